"""The words in a picture. Start at `reader.py`. It may import `images` and `runtime`."""
