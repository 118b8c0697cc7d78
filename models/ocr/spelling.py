"""From the recogniser's steps, one for each 8 pixels of a strip, to words."""

from bisect import bisect_left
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
_LEAST_SPACE = min(_SPACE_BETWEEN_LETTERS, *_SPACE_FOR_A_MARK.values())


def spell(
    pieces: Sequence[Array], symbols: Sequence[str], *, evenly: bool = False
) -> tuple[str, float]:
    """The words in the pieces of one line, and the mean chance of their symbols.

    If the letters are set `evenly`, only an empty place is a space.
    """
    words, chances = [], []
    for symbol, chance, space in (steps.T for steps in pieces):
        is_new = symbol != 0  # CTC's rule
        is_new[1:] &= symbol[1:] != symbol[:-1]
        [kept] = is_new.nonzero()
        if evenly:
            kept = kept[symbol[kept] != len(symbols) - 1]
            space = _empty_places(kept, len(symbol))
        characters = [symbols[index] for index in symbol[kept].astype(int).tolist()]
        words += _with_spaces(characters, kept.tolist(), space).split()
        chances += chance[kept].tolist()
    return " ".join(words), fmean(chances) if words else 0.0


def has_case(character: str) -> bool:
    return character.islower() or character.isupper()


def _with_spaces(characters: list[str], steps: list[int], space: Array) -> str:
    """`steps` are those of the characters. Only the few with some chance of a space are visited."""
    [likely] = (space >= _LEAST_SPACE).nonzero()
    gaps: dict[int, float] = {}  # by the character that follows
    for step, chance in zip(likely.tolist(), space[likely].tolist(), strict=True):
        if (at := bisect_left(steps, step)) == len(steps):
            break
        if steps[at] != step:
            gaps[at] = max(chance, gaps.get(at, 0))
        elif chance > _SPACE_FOR_A_MARK.get(characters[at], 1):
            characters[at] = " "
    for at, gap in gaps.items():
        if at and gap > _least_space(characters[at - 1], characters[at]):
            characters[at - 1] += " "
    return "".join(characters)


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
