"""Data sets as examples, their splits, and their stored features. It imports no other room."""
