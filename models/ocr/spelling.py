"""From the recogniser's steps, one for each 8 pixels of a strip, to words."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from memetag.models.runtime.network import Array

# In tight or outlined type a space often loses to CTC's blank. But inside a word, its chance is
# under this in all but about one gap in 1,000.
_SPACE_BETWEEN_LETTERS = 0.015
_SPACE_ELSEWHERE = 0.2  # beside digits and marks, as in "3.5" and "don't"
# Between two outlined words, a speck of the background is read as one of these.
_SPACE_FOR_A_MARK = {"-": 0.01, "·": 0.01, ":": 0.05, ".": 0.1}


def spell(pieces: Sequence[Array], symbols: Sequence[str]) -> tuple[str, float]:
    """The words in the pieces of one line, and the mean chance of their symbols."""
    words, chances = [], []
    for symbol, chance, space in (steps.T for steps in pieces):
        kept = np.flatnonzero((symbol != 0) & (np.diff(symbol, prepend=0) != 0))  # CTC's rule
        spaces, text, last = space.tolist(), "", 0
        for step in kept.tolist():
            character = symbols[int(symbol[step])]
            if spaces[step] > _SPACE_FOR_A_MARK.get(character, 1):
                character = " "
            gap = max(spaces[last + 1 : step], default=0)
            if text and gap > _least_space(text[-1], character):
                text += " "
            text, last = text + character, step
        words += text.split()
        chances += chance[kept].tolist()
    return " ".join(words), fmean(chances) if words else 0.0


def _least_space(before: str, after: str) -> float:
    """Chinese has no spaces, and its letters have no case."""
    cased = all(c.islower() or c.isupper() for c in (before, after))
    return _SPACE_BETWEEN_LETTERS if cased else _SPACE_ELSEWHERE
