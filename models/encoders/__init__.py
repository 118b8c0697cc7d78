"""Pictures and words as vectors. It may import `images` and `runtime`."""
