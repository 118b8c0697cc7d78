"""A line of text, and the strips of pixels that the networks see of it."""

from dataclasses import dataclass

import numpy as np

from memetag.models.images.decoding import Picture, resize
from memetag.models.ocr.detection import Box

HEIGHT = 48  # that PP-OCR's networks were trained on
# The recogniser reads clear text as well from a lower strip, without its rows of margin,
# as long as the letters keep most of their width. That is 60% of the work.
_LOW_HEIGHT, _MARGIN, _LOW_WIDTH = 32, 2, 0.86
_NARROWEST = 16
_LONGEST_PIECE, _ROOM_TO_CUT = 1600, 192


@dataclass(frozen=True, kw_only=True)
class Line:
    box: Box
    text: str
    confidence: float


def width(box: Box) -> int:
    return max(_NARROWEST, round(HEIGHT * box.length / box.height))


def cutting_seconds(box: Box) -> float:
    """The cost of making a strip, for the budget."""
    return 1e-4 + 2e-8 * (box.length * box.height + HEIGHT * width(box))


def strip(picture: Picture, box: Box) -> Picture:
    return resize(box.cut_from(picture), width(box), HEIGHT)


def low_strip(picture: Picture, box: Box) -> Picture:
    size = round(_LOW_WIDTH * width(box)), _LOW_HEIGHT + 2 * _MARGIN
    return resize(box.cut_from(picture), *size)[_MARGIN:-_MARGIN]


def padded(pixels: Picture, step: int) -> Picture:
    return np.pad(pixels, ((0, 0), (0, -pixels.shape[1] % step), (0, 0)), constant_values=128)


def pieces(rest: Picture, step: int) -> list[Picture]:
    """The recogniser's cost grows with the square of a strip's width: cut long ones at a gap."""
    found = []
    while rest.shape[1] > _LONGEST_PIECE + _ROOM_TO_CUT:
        start = _LONGEST_PIECE - _ROOM_TO_CUT
        ink = rest[:, start:_LONGEST_PIECE].std(axis=0).sum(axis=1)
        cut = start + int(np.convolve(ink, np.ones(8), "valid").argmin()) + 1
        found.append(rest[:, :cut])
        rest = rest[:, cut:]
    return [padded(piece, step) for piece in [*found, rest]]
