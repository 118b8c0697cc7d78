"""The lines of an animation's last frame, so that the next frame repeats no work.

Rows that have not changed are not searched again, and a caption is read once, however its
background moves.
"""

import cv2
import numpy as np

from memetag.models.budget import Budget
from memetag.models.images.decoding import Picture
from memetag.models.ocr.detection import Box
from memetag.models.ocr.lines import HEIGHT, Line, cutting_seconds, strip

_SECONDS_FOR_EACH_PAIR = 0.4e-6  # of boxes that are compared
_CUTS_IN_A_COMPARISON = 3  # what comparing two strips costs, in strips made


class LastFrame:
    def __init__(self) -> None:
        self._picture: Picture = np.empty((0, 0, 3), np.uint8)
        self._lines: list[Line] = []
        self._strips: dict[Line, Picture] = {}  # as each line looked when it was read

    def remember(self, picture: Picture, lines: list[Line]) -> None:
        self._picture, self._lines = picture, lines
        self._strips = {line: self._strips[line] for line in lines if line in self._strips}

    def changes(self, picture: Picture) -> tuple[range, list[Line]]:
        """The rows to search, and the lines in which no pixel has changed."""
        everything = range(len(picture))
        if picture.shape != self._picture.shape:
            self._lines = []
            return everything, []
        differing = np.flatnonzero((picture != self._picture).reshape(len(picture), -1).any(axis=1))
        changed = range(differing[0], differing[-1] + 1) if differing.size else range(0)
        spans = [changed, *(x.box.rows for x in self._lines if _overlap(x.box.rows, changed))]
        rows = range(min(span.start for span in spans), max(span.stop for span in spans))
        if 2 * len(rows) > len(picture):
            return everything, []
        return rows, [line for line in self._lines if not _overlap(line.box.rows, changed)]

    def reading_of(self, box: Box, picture: Picture, budget: Budget) -> Line | None:
        """The line that stood there, if it still does."""
        if not self._lines:
            return None
        search = len(self._lines) * _SECONDS_FOR_EACH_PAIR
        if not budget.afford(search + _CUTS_IN_A_COMPARISON * cutting_seconds(box), "lines"):
            return None
        for line in self._lines:
            old = line.box
            moved = max(abs(old.x - box.x), abs(old.y - box.y), abs(old.length - box.length) / 2)
            if moved < old.height / 5:
                if line not in self._strips:
                    self._strips[line] = strip(self._picture, old)
                return line if _same_strokes(self._strips[line], strip(picture, old)) else None
        return None


def is_new(box: Box, rows: range, unchanged: list[Line]) -> bool:
    """Not if a search of these rows has found all or part of an unchanged line beside them."""
    return _overlap(box.rows, rows) and not any(_holds(line.box, box) for line in unchanged)


def _holds(old: Box, box: Box) -> bool:
    if abs(old.y - box.y) > old.height / 2 or box.height > 1.5 * old.height:
        return False
    return abs(old.x - box.x) < old.reach[0]


def _overlap(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)


def _same_strokes(first: Picture, second: Picture) -> bool:
    """Whether the strongest edges in each, which are the letters', are edges in the other too."""
    a, b = (
        cv2.morphologyEx(strip, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)).max(axis=2)
        for strip in (first, second)
    )
    strong_a, strong_b = a > 0.7 * a.max(), b > 0.7 * b.max()
    changed = (strong_a & (b < a // 2)) | (strong_b & (a < b // 2))
    letter = np.ones(HEIGHT // 2)
    edges, lost = (np.convolve(x.sum(axis=0), letter) for x in (strong_a | strong_b, changed))
    return bool((lost <= 0.03 * edges + 1).all())
