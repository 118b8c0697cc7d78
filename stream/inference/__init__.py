"""From a content to its assessment: cache, batches, models and shadow. It may import `wire`."""
