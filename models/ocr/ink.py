"""A line's letters, without their outline and what is behind them."""

from dataclasses import replace

import cv2
import numpy as np

from memetag.models.images.decoding import Picture
from memetag.models.ocr.lines import Box, padded
from memetag.models.runtime.network import Array, Network

_TALLER = 1.2  # the detector's boxes cut off marks above and below the letters
_STRIDE = 8


def with_marks(box: Box) -> Box:
    return replace(box, height=_TALLER * box.height)


def ink_of(network: Network, strip: Picture) -> Array:
    """How much of each pixel is covered by a letter, from 0 to 1."""
    [ink] = network([padded(strip, _STRIDE)])
    return ink[:, : strip.shape[1]]


def prints(strip: Picture, ink: Array) -> list[Array]:
    """Two ways to show the line as Tesseract knows text: black on white, with an even margin."""
    return [_printed(ink, margin=4), _printed(_by_colour(strip, ink), margin=2)]


def _by_colour(strip: Picture, ink: Array) -> Array:
    """The pixels in and beside the ink that have its colour, which keeps fine strokes sharp."""
    near, around = (cv2.dilate(ink, np.ones((size, size), np.uint8)) for size in (3, 5))
    fill, edge = (
        np.average(strip.reshape(-1, 3), axis=0, weights=weights.ravel() + 1e-6)
        for weights in (ink**4, around * (1 - ink) ** 4)
    )
    likeness = (strip - edge) @ (fill - edge) / (np.square(fill - edge).sum() + 1)
    return np.asarray(np.clip(likeness, 0, 1) * np.clip(3 * near - 0.3, 0, 1))


def _printed(ink: Array, margin: int) -> Array:
    ink = np.clip((ink - 0.15) / 0.7, 0, 1)
    rows, columns = (np.flatnonzero((ink > 0.5).any(axis)) for axis in (1, 0))
    if rows.size:
        ink = ink[max(0, rows[0] - 1) : rows[-1] + 2, max(0, columns[0] - 1) : columns[-1] + 2]
    return np.pad((255 * (1 - _spaced(ink))).astype(np.uint8), margin, constant_values=255)


def _spaced(ink: Array) -> Array:
    """With wider gaps between words, since Tesseract misses those of tightly set capitals."""
    inked = np.flatnonzero((ink > 0.5).any(axis=0))
    steps = np.diff(inked)
    if not (gaps := steps[steps > 1] - 1).size:
        return ink
    wide = steps - 1 > max(2 * np.median(gaps), len(ink) / 5)
    middles = (inked[:-1] + steps // 2)[wide]
    return np.insert(ink, middles.repeat(len(ink) // 5), 0, axis=1)
