"""A line of text: its box, the strips of it that the networks see, and its place across frames."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from memetag.models.budget import Budget
from memetag.models.images.decoding import Picture, resize

HEIGHT = 48  # that PP-OCR's networks were trained on
# The recogniser reads clear text as well from a lower strip, without its rows of margin,
# as long as the letters keep most of their width. That is 60% of the work.
_LOW_HEIGHT, _MARGIN, _LOW_WIDTH = 32, 2, 0.86
STEP = 8  # pixels of a strip for each of the recogniser's outputs
_NARROWEST = 16
_LONGEST_PIECE, _ROOM_TO_CUT = 1600, 192
_SECONDS_FOR_EACH_PAIR = 0.4e-6  # of boxes that are compared
_CUTS_IN_A_COMPARISON = 3  # what comparing two strips costs, in strips made


def _no_outline() -> NDArray[np.float32]:
    return np.empty((0, 1, 2), np.float32)


@dataclass(frozen=True, kw_only=True)
class Box:
    x: float  # of the centre, in the picture's pixels
    y: float
    length: float
    height: float
    angle: float  # the direction of reading, in radians clockwise from left-to-right
    score: float
    mirrored: bool = False  # the next line lies to the left of that direction, not to the right
    # The outline of what the detector marked, if it found this box.
    core: NDArray[np.float32] = field(default_factory=_no_outline, compare=False, repr=False)

    @property
    def reach(self) -> tuple[float, float]:
        """How far the box extends from its centre, across and down the picture."""
        cos, sin = abs(math.cos(self.angle)), abs(math.sin(self.angle))
        length, height = self.length / 2, self.height / 2
        return cos * length + sin * height, sin * length + cos * height

    @property
    def rows(self) -> range:
        return range(math.floor(self.y - self.reach[1]), math.ceil(self.y + self.reach[1]))

    @property
    def strip_width(self) -> int:
        return max(_NARROWEST, round(HEIGHT * self.length / self.height))

    @property
    def cutting_seconds(self) -> float:
        """The cost of making a strip, for the budget."""
        return 1e-4 + 2e-8 * (self.length * self.height + HEIGHT * self.strip_width)

    def turned_over(self) -> Self:
        return replace(self, angle=self.angle + math.pi)

    def middle(self, heights: float) -> Self:
        """At most this long. It is enough for a first look."""
        return replace(self, length=min(self.length, heights * self.height))

    def strip(self, picture: Picture) -> Picture:
        return resize(self.cut_from(picture), self.strip_width, HEIGHT)

    def low_strip(self, picture: Picture) -> Picture:
        size = round(_LOW_WIDTH * self.strip_width), _LOW_HEIGHT + 2 * _MARGIN
        return resize(self.cut_from(picture), *size)[_MARGIN:-_MARGIN]

    def cut_from(self, picture: Picture) -> Picture:
        """The line, level and at its own size."""
        cos, sin = math.cos(self.angle), math.sin(self.angle)
        width, height = max(1, round(self.length)), max(1, round(self.height))
        u, v = (width - 1) / 2, (height - 1) / 2
        matrix = [[cos, -sin, self.x - cos * u + sin * v], [sin, cos, self.y - sin * u - cos * v]]
        flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        # warpAffine refuses pictures with a side of 32,767 or more, so it gets only a part.
        reach = (width + height) / 2 + 2
        left, top = max(0, int(self.x - reach)), max(0, int(self.y - reach))
        part = picture[top : int(self.y + reach), left : int(self.x + reach)]
        shifted = np.array(matrix) - [[0, 0, left], [0, 0, top]]
        level = cv2.warpAffine(part, shifted, (width, height), None, flags, cv2.BORDER_REPLICATE)
        return np.asarray(cv2.flip(level, 0) if self.mirrored else level)


@dataclass(frozen=True, kw_only=True)
class Line:
    box: Box
    text: str
    confidence: float


Afford = Callable[[float], bool]  # spends these seconds, if the budget has them
Read = Callable[[list[Box]], dict[Box, Line]]  # leaves out what the budget does not cover


def weight(lines: Iterable[Line]) -> float:
    """How much has been read, in letters. Doubtful ones count for far less."""
    return sum(len(line.text.replace(" ", "")) * line.confidence**4 for line in lines)


def padded(pixels: Picture, step: int) -> Picture:
    right, grey = -pixels.shape[1] % step, (128, 128, 128)
    return np.asarray(cv2.copyMakeBorder(pixels, 0, 0, 0, right, cv2.BORDER_CONSTANT, value=grey))


def pieces(rest: Picture) -> list[Picture]:
    """The recogniser's cost grows with the square of a strip's width: cut long ones at a gap."""
    found = []
    while rest.shape[1] > _LONGEST_PIECE + _ROOM_TO_CUT:
        start = _LONGEST_PIECE - _ROOM_TO_CUT
        ink = rest[:, start:_LONGEST_PIECE].std(axis=0).sum(axis=1)
        cut = start + int(np.convolve(ink, np.ones(8), "valid").argmin()) + 1
        found.append(rest[:, :cut])
        rest = rest[:, cut:]
    return [padded(piece, STEP) for piece in [*found, rest]]


class LastFrame:
    """The lines of an animation's last frame, so that the next frame repeats no work.

    Rows that have not changed are not searched again, and a caption is read once, however its
    background moves.
    """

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
        if not budget.afford(search + _CUTS_IN_A_COMPARISON * box.cutting_seconds, "lines"):
            return None
        for line in self._lines:
            old = line.box
            moved = max(abs(old.x - box.x), abs(old.y - box.y), abs(old.length - box.length) / 2)
            if moved < old.height / 5:
                if line not in self._strips:
                    self._strips[line] = old.strip(self._picture)
                return line if _same_strokes(self._strips[line], old.strip(picture)) else None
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
