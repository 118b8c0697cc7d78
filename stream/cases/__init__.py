"""One review for a meme and its copies (`cases.py`), and decisions that reach back (`reviser.py`).

Imports run reviser, publisher -> window -> cases, changes, index, findings.
"""
