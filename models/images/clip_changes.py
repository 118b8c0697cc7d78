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
_Part = tuple[slice, slice]

SECONDS_APART = 0.5  # whatever is shown for this long is read
_MOST_SAVED = 3  # readings that a still picture saves up, so that even its faint changes are read
_CELL, _SAME_CELL = 4, 12  # a picture has changed if the mean of any cell has, by more than this
_NEW, _EDGE = 32, 48  # a new stroke's pixels have changed by this much, and lie on such an edge
_WORD = (40, 12)  # the window in which their share is taken
# A share of new strokes counts if it is this many times what is usual there, within these bounds.
_UNUSUAL, _SHARES = 3, (0.06, 0.2)
_FADING = 0.9  # of what is usual, in each frame
_FLOW_SIDE = 64  # the least that OpenCV's optical flow is given
_REACH = 96  # motion is followed only this far around new strokes
_SECONDS_TO_COMPARE, _SECONDS_TO_MOVE, _SECONDS_TO_FOLLOW = 3e-9, 1.5e-9, 10e-9  # for each pixel


class Changes:
    """Of one track. Its choices never depend on the budget, so every reading makes the same."""

    def __init__(self, pay: Callable[[float], None]) -> None:
        self._pay = pay
        self._last: Glimpse = np.empty((0, 0), np.uint8)
        self._cells_read: cv2.typing.MatLike = self._last
        self._usual: cv2.typing.MatLike = self._last
        self._motion = np.empty((0, 0, 2), np.int16)  # of each pixel, when last found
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
            self._motion = np.zeros((*glimpse.shape, 2), np.int16)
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
        for moved in (self._moved_as_before, self._moved_anew):
            if shares.max() > _SHARES[0]:
                part = _around(shares > _SHARES[0])
                now, last = glimpse[part].copy(), self._last[part].copy()
                new[part] &= cv2.absdiff(now, moved(part, now, last)) > _NEW
                shares = _shares(new)
        found = (shares > np.clip(_UNUSUAL * self._usual, *_SHARES)).any()
        around = cv2.dilate(shares, np.ones((_WORD[0] // _CELL,) * 2, np.uint8))
        self._usual = np.maximum(_FADING * self._usual, around)
        return bool(found)

    def _moved_as_before(self, part: _Part, now: Glimpse, last: Glimpse) -> cv2.typing.MatLike:
        """Steady motion, such as a pan, need not be found again."""
        self._pay(now.size * _SECONDS_TO_MOVE)
        return _moved(last, self._motion[part], cv2.INTER_NEAREST)

    def _moved_anew(self, part: _Part, now: Glimpse, last: Glimpse) -> cv2.typing.MatLike:
        self._pay(now.size * _SECONDS_TO_FOLLOW)
        # One that has seen a small picture keeps its settings for that size.
        flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        motion = flow.calc(now, last, np.empty(0))
        self._motion[part] = np.rint(motion)
        return _moved(last, motion, cv2.INTER_LINEAR)


def _around(cells: NDArray[np.bool_]) -> _Part:
    """The pixels of these cells, and those that may have moved there."""
    x, y, width, height = (_CELL * n for n in cv2.boundingRect(cells.view(np.uint8)))
    return np.s_[max(0, y - _REACH) : y + height + _REACH, max(0, x - _REACH) : x + width + _REACH]


def _moved(plane: Glimpse, motion: cv2.typing.MatLike, method: int) -> cv2.typing.MatLike:
    flags = method | cv2.WARP_RELATIVE_MAP
    return cv2.remap(plane, motion, np.empty(0), flags, None, cv2.BORDER_REPLICATE)


def _cells(plane: Glimpse) -> cv2.typing.MatLike:
    return cv2.resize(plane, None, fx=1 / _CELL, fy=1 / _CELL, interpolation=cv2.INTER_AREA)


def _shares(marked: NDArray[np.bool_]) -> cv2.typing.MatLike:
    """Of marked pixels, in the window around each cell."""
    cells = _cells(marked * np.uint8(255)).astype(np.float32) / 255
    return cv2.blur(cells, [side // _CELL for side in _WORD], borderType=cv2.BORDER_CONSTANT)
