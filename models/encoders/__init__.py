"""Pictures and words as vectors. It may import `bundles`, `images` and `runtime`."""
