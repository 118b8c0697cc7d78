"""A line's letters, without their outline and what is behind them."""

import math
from dataclasses import replace

import cv2
import numpy as np

from memetag.models.images.decoding import Picture, resize
from memetag.models.ocr.lines import HEIGHT, Box, padded
from memetag.models.runtime.network import Array, Network

WAYS = 3  # that `prints` has
_TALLER = 1.2  # the detector's boxes cut off marks above and below the letters
_STRIDE = 8
_SLOPES = np.linspace(-0.1, 0.1, 41)  # by which the detector's box may be off
_ROOM = 1.3  # the height of a fitted box, against that of its letters


def with_marks(box: Box) -> Box:
    return replace(box, height=_TALLER * box.height)


def ink_of(network: Network, strip: Picture) -> Array:
    """How much of each pixel is covered by a letter, from 0 to 1."""
    [ink] = network([padded(strip, _STRIDE)])
    return ink[:, : strip.shape[1]]


def sharpness(ink: Array) -> float:
    """Near 1 where each pixel is plainly ink or plainly not. A texture comes out grey."""
    return float(np.square(ink).sum() / (ink.sum() + 1e-6))


def fitted(box: Box, ink: Array) -> Box:
    """Level with its letters and close around them. Tall and low letters mislead the detector."""
    rows, columns = np.nonzero(ink > 0.5)
    if not rows.size:
        return box
    down, along = rows - (HEIGHT - 1) / 2, columns - (ink.shape[1] - 1) / 2

    def evenness(slope: float) -> float:
        levels = (down - slope * along).round().astype(int)
        return float(np.square(np.bincount(levels - levels.min())).sum()) - abs(slope)

    slope = max(_SLOPES.tolist(), key=evenness)
    top, bottom = np.percentile(down - slope * along, [0.3, 99.7])
    middle, height = (box.height / HEIGHT * x for x in ((top + bottom) / 2, bottom - top + 2))
    return replace(
        box,
        x=box.x - middle * math.sin(box.angle),
        y=box.y + middle * math.cos(box.angle),
        angle=box.angle + math.atan(slope),
        height=float(np.clip(_ROOM * height, box.height / 2, box.height)),
    )


def prints(network: Network, picture: Picture, box: Box, ink: Array) -> list[Array]:
    """Ways to show the line as Tesseract knows text: black on white, with an even margin."""
    cut = (close := fitted(box, ink)).cut_from(picture)
    closer = ink_of(network, strip := resize(cut, close.strip_width, HEIGHT))
    shapes = _by_shape(resize(cut, 2 * close.strip_width, 2 * HEIGHT), closer)
    return [
        _printed(ink, margin=4),
        _printed(cv2.resize(shapes, closer.shape[::-1], interpolation=cv2.INTER_AREA), margin=4),
        _printed(_by_colour(strip, closer), margin=3),
    ]


def _by_shape(pixels: Picture, ink: Array) -> Array:
    """The light or the dark shapes that lie within the ink, which keeps dots and drops specks."""
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    ink = cv2.resize(ink, grey.shape[::-1])
    near = cv2.dilate(ink, np.ones((9, 9), np.uint8)) > 0.5
    if not near.any():
        return ink
    light = grey > cv2.threshold(grey[near], 0, 1, cv2.THRESH_OTSU)[0]
    fill = light == (ink[near & light].sum() > ink[near].mean() * (near & light).sum())
    _, shapes = cv2.connectedComponents(fill.astype(np.uint8), connectivity=4)
    within = np.bincount(shapes.ravel(), near.ravel()) > 0.9 * np.bincount(shapes.ravel())
    return np.asarray(fill & within[shapes], np.float32)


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
