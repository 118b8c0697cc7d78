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


def spell(
    pieces: Sequence[Array], symbols: Sequence[str], *, evenly: bool = False
) -> tuple[str, float]:
    """The words in the pieces of one line, and the mean chance of their symbols.

    If the letters are set `evenly`, only an empty place is a space.
    """
    words, chances = [], []
    for symbol, chance, space in (steps.T for steps in pieces):
        kept = np.flatnonzero((symbol != 0) & (np.diff(symbol, prepend=0) != 0))  # CTC's rule
        if evenly:
            kept = kept[symbol[kept] != len(symbols) - 1]
            space = _empty_places(kept, len(symbol))
        spaces, text, last = space.tolist(), "", 0
        for step in kept.tolist():
            character = symbols[int(symbol[step])]
            if spaces[step] > _SPACE_FOR_A_MARK.get(character, 1):
                character = " "
            gap = max(spaces[last + 1 : step], default=0)
            if text and gap > _SPACE_BETWEEN_LETTERS and gap > _least_space(text[-1], character):
                text += " "
            text, last = text + character, step
        words += text.split()
        chances += chance[kept].tolist()
    return " ".join(words), fmean(chances) if words else 0.0


def has_case(character: str) -> bool:
    return character.islower() or character.isupper()


def _empty_places(letters: Array, steps: int) -> Array:
    """1 at the step after each letter that a wide gap follows, and 0 elsewhere."""
    empty = np.zeros(steps)
    if (gaps := np.diff(letters)).size:
        empty[letters[:-1][gaps > 1.7 * np.median(gaps)] + 1] = 1
    return empty


def _least_space(before: str, after: str) -> float:
    """Chinese has no spaces, and its letters have no case."""
    cased = has_case(before) and has_case(after)
    return _SPACE_BETWEEN_LETTERS if cased else _SPACE_ELSEWHERE
