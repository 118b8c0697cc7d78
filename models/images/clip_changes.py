"""Which of a clip's frames to read. There is time to look at each, and to read about one in ten.

A frame is read when strokes appear in it that the motion since the last frame does not explain.
That finds a caption that is shown for one frame. What fades or slides in is found by also reading
a changing picture at a steady rate.
"""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.typing import NDArray

Glimpse = NDArray[np.uint8]  # (height, width): a small copy of a frame's planes, one below another

SECONDS_APART = 0.5  # whatever is shown for this long is read
_MOST_SAVED = 3  # readings that a still picture saves up, so that even its faint changes are read
_CELL, _SAME_CELL = 4, 12  # a picture has changed if the mean of any cell has, by more than this
_NEW, _EDGE = 32, 48  # a new stroke's pixels have changed by this much, and lie on such an edge
_WORD = (40, 12)  # the window in which their share is taken
# A share of new strokes counts if it is this many times what is usual there, within these bounds.
_UNUSUAL, _SHARES = 3, (0.06, 0.2)
_FADING = 0.9  # of what is usual, in each frame
_FLOW_SIDE = 64  # the least that OpenCV's optical flow is given
_SECONDS_TO_COMPARE, _SECONDS_TO_FOLLOW = 3e-9, 9e-9  # for each pixel of a glimpse


class Changes:
    """Of one track. Its choices never depend on the budget, so every reading makes the same."""

    def __init__(self, pay: Callable[[float], None]) -> None:
        self._pay = pay
        self._flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._last: Glimpse = np.empty((0, 0), np.uint8)
        self._cells_read: cv2.typing.MatLike = self._last
        self._usual: cv2.typing.MatLike = self._last
        self._saved: float = _MOST_SAVED

    def should_read(self, glimpse: Glimpse, seconds: float) -> bool:
        """For each frame in turn, with the time for which it is shown."""
        self._pay(glimpse.size * _SECONDS_TO_COMPARE)
        short = [(0, max(0, _FLOW_SIDE - side) + -side % _CELL) for side in glimpse.shape]
        glimpse = np.pad(glimpse, short, "edge")
        cells = _cells(glimpse)
        self._saved = min(_MOST_SAVED, self._saved + seconds / SECONDS_APART)
        if glimpse.shape != self._last.shape:
            self._usual, read = np.zeros(cells.shape, np.float32), True
        else:
            changed = cv2.absdiff(cells, self._cells_read).max() > _SAME_CELL
            read = (self._has_new_strokes(glimpse) or self._saved >= 1) and bool(changed)
        self._last = glimpse
        if read:
            self._cells_read, self._saved = cells, max(0, self._saved - 1)
        return read

    def _has_new_strokes(self, glimpse: Glimpse) -> bool:
        # Letters are rich in upright edges, and horizons and blinds are not.
        edges = cv2.morphologyEx(glimpse, cv2.MORPH_GRADIENT, np.ones((1, 3), np.uint8)) > _EDGE
        new = edges & (cv2.absdiff(glimpse, self._last) > _NEW)
        shares = _shares(new)
        if shares.max() > _SHARES[0]:
            self._pay(glimpse.size * _SECONDS_TO_FOLLOW)
            motion = self._flow.calc(glimpse, self._last, np.empty(0))
            flags = cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP
            moved = cv2.remap(self._last, motion, np.empty(0), flags, None, cv2.BORDER_REPLICATE)
            shares = _shares(new & (cv2.absdiff(glimpse, moved) > _NEW))
        found = (shares > np.clip(_UNUSUAL * self._usual, *_SHARES)).any()
        around = cv2.dilate(shares, np.ones((_WORD[0] // _CELL,) * 2, np.uint8))
        self._usual = np.maximum(_FADING * self._usual, around)
        return bool(found)


def _cells(plane: Glimpse) -> cv2.typing.MatLike:
    return cv2.resize(plane, None, fx=1 / _CELL, fy=1 / _CELL, interpolation=cv2.INTER_AREA)


def _shares(marked: NDArray[np.bool_]) -> cv2.typing.MatLike:
    """Of marked pixels, in the window around each cell."""
    cells = _cells(marked * np.uint8(255)).astype(np.float32) / 255
    return cv2.blur(cells, [side // _CELL for side in _WORD], borderType=cv2.BORDER_CONSTANT)
