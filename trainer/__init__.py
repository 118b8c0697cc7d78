"""Data sets, training and evaluation. Start at `train.py`. It may import `models` only."""
