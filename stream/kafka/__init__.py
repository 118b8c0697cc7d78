"""Reading, writing and committing without losing a post. It may import `wire`."""
