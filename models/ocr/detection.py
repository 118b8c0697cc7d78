"""Where the lines of text are: the geometry around PP-OCR's detector."""

import math
from dataclasses import replace

import cv2
import numpy as np
from numpy.typing import NDArray

from memetag.models.budget import Budget
from memetag.models.images.decoding import Picture, detection_scale, resize
from memetag.models.ocr.lines import Box
from memetag.models.runtime.network import Network

_STRIDE = 32  # the detector takes multiples of this
_TILE, _TILE_MARGIN = 1024, 64  # a long strip goes through in tiles, to bound memory
# PP-OCR's own: the chance above which a pixel is text, the mean chance that makes a line, and how
# far a line's core, which is what the detector marks, is grown back to its full size.
_PIXEL_THRESHOLD, _LINE_THRESHOLD, _GROWTH = 0.3, 0.5, 1.6
# A search of up to this many pixels that finds only lines lower than this is done again, closer.
_SMALL_SEARCH, _SMALL_LINE, _CLOSER = 600_000, 15, 1.4
_SECONDS_FOR_EACH_PIXEL = 0.16e-6
_SECONDS_TO_JOIN = 4e-6  # for each pair of lines in a band
_SECONDS_AFTER_A_STRIP = 3  # are kept back from its search, to read and encode what was found


def find_lines(detector: Network, picture: Picture, rows: range, budget: Budget) -> list[Box]:
    """The lines in and around these rows, searched for at the whole picture's scale."""
    scale = detection_scale(picture.shape[1], picture.shape[0])
    around = round(_TILE_MARGIN / scale)
    top = max(0, rows.start - around)
    band = picture[top : rows.stop + around]
    chance = _text_chance(detector, _scaled(band, scale), budget)
    boxes, small_search = _boxes(chance, band), chance.size <= _SMALL_SEARCH
    # Letters at the edge of its sight come out in fragments, above all on a busy background.
    only_small = all(box.height * scale < _SMALL_LINE for box in boxes)
    if only_small and chance.max() > _LINE_THRESHOLD and scale < 0.9 and small_search:
        chance = _text_chance(detector, _scaled(band, min(1, _CLOSER * scale)), budget)
        boxes = _boxes(chance, band)
    down = np.array([0, top], np.float32)
    return [replace(box, y=box.y + top, core=box.core + down) for box in boxes] if top else boxes


def find_in_band(detector: Network, band: Picture, budget: Budget) -> list[Box]:
    """The lines in a straightened part of a picture, at the scale that it has."""
    scaled = _scaled(band, 1)
    if budget.left < 2 * scaled.shape[0] * scaled.shape[1] * _SECONDS_FOR_EACH_PIXEL:
        budget.unexamined.add("lines")
        return []
    boxes = _boxes(_text_chance(detector, scaled, budget), band)
    return boxes if budget.afford(len(boxes) ** 2 * _SECONDS_TO_JOIN, "lines") else []


def margin(length: float, height: float) -> float:
    """What a line's core lacks of the line's length, and of its height."""
    return _GROWTH * length * height / (length + height)


def _scaled(picture: Picture, scale: float) -> Picture:
    height, width = (_STRIDE * max(1, round(n * scale / _STRIDE)) for n in picture.shape[:2])
    return resize(picture, width, height)


def _boxes(chance: NDArray[np.float32], picture: Picture) -> list[Box]:
    height, width = chance.shape
    mask = cv2.dilate((chance > _PIXEL_THRESHOLD).view(np.uint8), np.ones((2, 2), np.uint8))
    outlines, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    stretch = np.array([picture.shape[1] / width, picture.shape[0] / height], np.float32)
    boxes = []
    for outline in outlines:
        core = cv2.minAreaRect(outline)
        if min(core[1]) < 2:
            continue
        score = _mean_inside(chance, outline)
        if score >= _LINE_THRESHOLD:
            boxes.append(_grown(outline.astype(np.float32) * stretch, score))
    return boxes


def _text_chance(detector: Network, picture: Picture, budget: Budget) -> NDArray[np.float32]:
    """It is 0 in the tiles of a long strip that the budget does not cover."""
    axis = int(np.argmax(picture.shape[:2]))
    length = picture.shape[axis]
    starts = range(0, length, _TILE)
    spans = [range(max(0, s - _TILE_MARGIN), min(length, s + _TILE + _TILE_MARGIN)) for s in starts]
    costs = [len(span) * picture.shape[1 - axis] * _SECONDS_FOR_EACH_PIXEL for span in spans]
    budget.spend(costs[0])
    if len(spans) == 1:
        return np.asarray(detector([picture])[0][0], np.float32)
    keep, covered = min(_SECONDS_AFTER_A_STRIP, budget.left / 2), 1
    while covered < len(spans) and budget.afford(costs[covered], "area", keep=keep):
        covered += 1
    tiles = detector([picture.take(span, axis) for span in spans[:covered]])
    chance = np.zeros(picture.shape[:2], np.float32)
    for tile, start, span in zip(tiles, starts, spans, strict=False):
        inner = tile[0].swapaxes(0, axis)[start - span.start :][:_TILE]
        chance.swapaxes(0, axis)[start : start + _TILE] = inner
    return chance


def _mean_inside(chance: NDArray[np.float32], outline: cv2.typing.MatLike) -> float:
    x, y, width, height = cv2.boundingRect(outline)
    inside = np.zeros((height, width), np.uint8)
    cv2.drawContours(inside, [outline], 0, 1, cv2.FILLED, offset=(-x, -y))
    return float(cv2.mean(chance[y : y + height, x : x + width], inside)[0])


def _grown(outline: NDArray[np.float32], score: float) -> Box:
    (x, y), (length, height), degrees = cv2.minAreaRect(outline)
    while not -45 <= degrees < 45:  # to the side that is nearest to level
        length, height, degrees = height, length, degrees - math.copysign(90, degrees)
    if height > 2 * length:  # a line that runs down the picture, rather than one tall letter
        length, height, degrees = height, length, degrees + 90
    grown = margin(length, height)
    length, height = length + grown, height + grown
    angle = math.radians(degrees)
    return Box(x=x, y=y, length=length, height=height, angle=angle, score=score, core=outline)
