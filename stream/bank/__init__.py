"""The bank's and the feedback's topics. It may import `inference`, `kafka` and `wire`."""
