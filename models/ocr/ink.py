"""A line's letters, without their outline and what is behind them."""

from dataclasses import replace

import numpy as np

from memetag.models.images.decoding import Picture
from memetag.models.ocr.lines import Box, padded
from memetag.models.runtime.network import Array, Network

_TALLER = 1.2  # the detector's boxes cut off marks above and below the letters
_STRIDE = 8
_MARGIN = 6


def with_marks(box: Box) -> Box:
    return replace(box, height=_TALLER * box.height)


def ink_of(network: Network, picture: Picture, box: Box) -> Array:
    """How much of each pixel of the line's strip is covered by a letter, from 0 to 1."""
    pixels = with_marks(box).strip(picture)
    [ink] = network([padded(pixels, _STRIDE)])
    return ink[:, : pixels.shape[1]]


def as_print(ink: Array) -> Array:
    """Black on white with an even margin, which is what Tesseract was trained on."""
    ink = np.clip((ink - 0.15) / 0.7, 0, 1)
    rows, columns = (np.flatnonzero((ink > 0.5).any(axis)) for axis in (1, 0))
    if rows.size:
        ink = ink[max(0, rows[0] - 1) : rows[-1] + 2, max(0, columns[0] - 1) : columns[-1] + 2]
    return np.pad((255 * (1 - ink)).astype(np.uint8), _MARGIN, constant_values=255)
