"""A small recogniser of plain ASCII, which leaves the words that it doubts to PP-OCR's.

It takes a tenth of the time. `recipes/scripts/first_reader.py` trains it.
"""

import string
from collections.abc import Sequence
from itertools import groupby, pairwise

import numpy as np

from memetag.models.ocr.english import ranks
from memetag.models.ocr.lines import STEP
from memetag.models.runtime.network import Array, Network

OTHER = "\N{REPLACEMENT CHARACTER}"  # anything that is not ASCII, or is hard to make out
SYMBOLS = ["", *string.digits, *string.ascii_letters, *string.punctuation, OTHER, " "]

_SPACE = SYMBOLS.index(" ")
# The certainty that each step of a word needs. A slip seldom spells another English word.
_SURE, _SURE_IF_ENGLISH = 0.98, 0.85
_MARGIN = 3  # steps on each side of a word, which PP-OCR sees with it
_CALL = 6  # what one more call of PP-OCR costs, in steps
_MOST_DOUBTED = 0.5  # of a line; with more, PP-OCR reads it whole


class FirstReader:
    """It takes low strips, and gives steps as `recogniser` does."""

    def __init__(self, own: Network, recogniser: Network, symbols: list[str]) -> None:
        self._own = own
        self._recogniser = recogniser
        self._ids = np.array([symbols.index(s.replace(OTHER, "")) for s in SYMBOLS])

    def __call__(self, strips: Sequence[Array]) -> list[Array]:
        return [self._steps(strip) for strip in strips]

    def _steps(self, strip: Array) -> Array:
        [chances] = self._own([strip])
        best = chances.argmax(axis=1)
        steps = np.stack([self._ids[best], _certainty(chances), best == _SPACE], axis=1)
        for start, stop in reversed(doubted(best, steps[:, 1])):
            steps = np.concatenate([steps[:start], self._again(strip, start, stop), steps[stop:]])
        return steps

    def _again(self, strip: Array, start: int, stop: int) -> Array:
        """PP-OCR's steps for these words. It may put a letter, or a space, one step aside."""
        left, right = min(start, _MARGIN), min(strip.shape[1] // STEP - stop, _MARGIN)
        [steps] = self._recogniser([strip[:, (start - left) * STEP : (stop + right) * STEP]])
        spaces = np.flatnonzero(steps[:, 0] == self._ids[_SPACE])
        first = max([left - 1, *spaces[spaces <= left]]) if left else 0
        last = len(steps) - right
        return steps[first : min([last + 1, *spaces[spaces >= last - 1]]) if right else None]


def _certainty(chances: Array) -> Array:
    """For each step, the chance that it changes no word.

    A symbol may fill several steps. So a step may as well be blank, or have a neighbour's symbol,
    if a neighbour has its own.
    """
    at, around = np.arange(len(chances)), np.pad(chances, ((1, 1), (0, 0)))
    symbols = around.argmax(axis=1)
    before, own, after = symbols[:-2], symbols[1:-1], symbols[2:]
    harmless = np.zeros_like(chances)
    harmless[at, before] = harmless[at, after] = harmless[:, 0] = 1
    harmless[at, own] = 0
    spare = np.where(own, np.maximum(around[at, own], around[at + 2, own]), 1)
    spare[(before == after) & (before != 0)] = 0  # it decides whether a letter is double
    return np.asarray(chances[at, own] + spare * (chances * harmless).sum(axis=1))


def doubted(best: Array, certainty: Array) -> list[tuple[int, int]]:
    """The spans of steps to read again: whole words, from one sure space to another."""
    spaces = np.flatnonzero((certainty >= _SURE_IF_ENGLISH) & (best == _SPACE)).tolist()
    symbols, certainties = best.tolist(), certainty.tolist()
    spans: list[tuple[int, int]] = []
    for before, stop in pairwise([-1, *spaces, len(best)]):
        word = "".join(SYMBOLS[n] for n, _ in groupby(symbols[before + 1 : stop]))
        if not _is_settled(word, min(certainties[before + 1 : stop], default=1)):
            near = spans and before - spans[-1][1] < _CALL + 2 * _MARGIN
            spans.append((spans.pop()[0] if near else before + 1, stop))
    share = sum(stop - start for start, stop in spans) / len(best)
    return [(0, len(best))] if share > _MOST_DOUBTED or not best.any() else spans


def _is_settled(word: str, certainty: float) -> bool:
    if OTHER in word or certainty < _SURE_IF_ENGLISH:
        return False
    bare = word.lower().strip(string.punctuation).removesuffix("'s")
    return certainty >= _SURE or bare in ranks()
