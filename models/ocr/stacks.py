"""Words whose upright letters stand one below the other, as on a hotel's sign.

The detector finds such a word as a line that runs down, as single letters, or as some of each.
Its letters are cut out and set side by side, to be read like any other line.
"""

import math
import unicodedata
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median

import cv2
import numpy as np
from numpy.typing import NDArray
from rapidfuzz import fuzz

from memetag.models.images.decoding import Picture
from memetag.models.ocr.lines import Afford, Box, Line, Read
from memetag.models.ocr.spelling import has_case

_MOST_PIECES = 300
_LEAST_PITCH = 0.6  # in widths of the column. The letters of a sideways line are closer.
_READ = 0.85
_SECONDS_FOR_EACH_PIXEL, _SECONDS_FOR_EACH_CELL = 1e-8, 1e-5  # to find where to cut a column


@dataclass(frozen=True, kw_only=True)
class Stack(Box):
    """`length` and `height` are those of its letters side by side."""

    cells: tuple[float, ...]  # the middle row of each letter

    def cut_from(self, picture: Picture) -> Picture:
        size = max(1, round(self.length / len(self.cells))), max(1, round(self.height / 1.2))
        row = np.hstack([cv2.getRectSubPix(picture, size, (self.x, y)) for y in self.cells])
        edge = round(0.1 * size[1])
        return np.pad(row, ((edge, edge), (0, 0), (0, 0)), "edge")


@dataclass(frozen=True)
class _Column:
    pieces: list[Line]  # from the top

    @property
    def x(self) -> float:
        return median(piece.box.x for piece in self.pieces)

    @property
    def width(self) -> float:
        return max(2 * piece.box.reach[0] for piece in self.pieces)

    @property
    def rows(self) -> range:
        return range(self.pieces[0].box.rows.start, max(x.box.rows.stop for x in self.pieces))

    @property
    def pitches(self) -> list[float]:
        """Estimates of the distance from one letter to the next."""
        single = [x.box.y for x in self.pieces if len(x.text) == 1]
        pitches = [b - a for a, b in pairwise(single)]
        for piece in self.pieces:
            if (letters := len(piece.text.replace(" ", ""))) > 2:
                pitches += [piece.box.length / letters] * letters
        return pitches

    def surer(self, word: Line) -> Line:
        """The recogniser can also read a column as it stands, and may have done so better."""
        whole = self.pieces[0]
        same = len(self.pieces) == 1 and len(whole.text) == len(word.text) > 1
        return whole if same and whole.confidence > word.confidence else word


def with_stacks(
    picture: Picture, lines: list[Line], read: Read, afford: Afford
) -> tuple[list[Line], bool]:
    """The lines, with stacked words side by side as one line, and whether one stayed unread."""
    unread = False
    for columns in _groups(_columns([x for x in lines if _may_be_stacked(x)][:_MOST_PIECES])):
        pieces = [piece for column in columns for piece in column.pieces]
        pitches = [pitch for column in columns for pitch in column.pitches]
        width = median(column.width for column in columns)
        letters = [c for piece in pieces for c in piece.text if c != " "]
        cased = sum(map(has_case, letters))
        if len(pitches) < 3 or cased < 0.6 * len(letters) or median(pitches) < _LEAST_PITCH * width:
            continue
        pitch = median(pitches)
        each_row = pitch * _SECONDS_FOR_EACH_PIXEL + _SECONDS_FOR_EACH_CELL / pitch
        if not afford(len(columns) * len(picture) * each_row):
            continue
        stacks = _stacks(picture, columns, pitch)
        found = read(list(stacks))
        both = (
            (c, found[stack]) for c, stack in zip(columns, stacks, strict=True) if stack in found
        )
        words = [column.surer(word) for column, word in both if any(map(has_case, word.text))]
        if not words or _are_sideways(columns, words):
            continue
        confidence = fmean([x.confidence for x in words], [len(x.text) for x in words])
        before = fmean([x.confidence for x in pieces], [len(x.text) + 0.01 for x in pieces])
        text = unicodedata.normalize("NFKC", " ".join(word.text for word in words))
        if confidence > max(_READ, before - 0.12) and len(text) >= 0.8 * len(letters):
            box = _around(stacks)
            inside = [x for x in lines if x in pieces or _is_a_row_of(box, x)]
            lines = [x for x in lines if x not in inside]
            lines.append(Line(box=box, text=text, confidence=confidence))
        else:
            unread |= _are_words(columns)
    return lines, unread


def _are_words(columns: list[_Column]) -> bool:
    """A keyboard has short columns, and a pattern of rings is not clearly letters."""
    clear = [sum(len(x.text) == 1 and x.box.score > 0.62 for x in c.pieces) for c in columns]
    longest = max(sum(has_case(c) for x in column.pieces for c in x.text) for column in columns)
    return sum(clear) >= 8 and longest >= 4


def _are_sideways(columns: list[_Column], words: list[Line]) -> bool:
    """Stacked letters read alike both ways. Those of a sideways line only pass for others."""
    sure = [x.text for c in columns for x in c.pieces if x.confidence > 0.97 and len(x.text) > 3]
    again = "".join(word.text for word in words).replace(" ", "").lower()
    alike = [fuzz.partial_ratio(text.replace(" ", "").lower(), again) for text in sure]
    return bool(alike) and fmean(alike) < 80


def is_latin_column(line: Line) -> bool:
    """Seen from the side, its letters would pass for those of another script."""
    letters, box = len(line.text), line.box
    wide_apart = box.length > _LEAST_PITCH * box.height * letters
    return math.sin(box.angle) > 0.98 and wide_apart and letters > 1 and line.confidence > 0.6


def _may_be_stacked(line: Line) -> bool:
    across, down = line.box.reach
    runs_down = math.sin(line.box.angle) > 0.98
    return across > 4 and (runs_down or (len(line.text) <= 3 and down > 0.7 * across))


def _columns(pieces: list[Line]) -> list[_Column]:
    columns: list[list[Line]] = []
    for piece in sorted(pieces, key=lambda piece: piece.box.y):
        for column in columns:
            last, box = column[-1].box, piece.box
            width = 2 * max(last.reach[0], box.reach[0])
            if abs(last.x - box.x) < width / 2 and box.rows.start - last.rows.stop < 3 * width:
                column.append(piece)
                break
        else:
            columns.append([piece])
    return [_Column(column) for column in columns]


def _groups(columns: list[_Column]) -> list[list[_Column]]:
    """Columns of like width that stand side by side, from the left."""
    groups: list[list[_Column]] = []
    for column in sorted(columns, key=lambda column: column.x):
        for group in groups:
            width = max(other.width for other in group)
            top, bottom = min(x.rows.start for x in group), max(x.rows.stop for x in group)
            beside = top < column.rows.stop and column.rows.start < bottom
            if beside and column.x - group[-1].x < 8 * width and 1 / 3 < column.width / width < 3:
                group.append(column)
                break
        else:
            groups.append([column])
    return groups


def _stacks(picture: Picture, columns: list[_Column], about: float) -> list[Stack]:
    """Cut at equal steps, where the fewest strokes are crossed."""
    strokes = [_strokes(picture, column.x, 0.45 * about) for column in columns]
    both = list(zip(columns, strokes, strict=True))
    pitch = min(
        (about * np.linspace(0.8, 1.2, 41)).tolist(),
        key=lambda pitch: sum(_cuts(c.rows, s, pitch)[0] * len(c.rows) for c, s in both),
    )
    stacks = []
    for column, rows in both:
        first = _cuts(column.rows, rows, pitch)[1] + pitch / 2
        start, stop = column.rows.start + pitch / 8, column.rows.stop - pitch / 8
        cells = [y for y in np.arange(first - pitch, stop, pitch).tolist() if y > start]
        cells = _completed(cells or [(start + stop) / 2], rows, pitch)
        stacks.append(
            Stack(
                x=column.x,
                y=fmean(cells),
                length=0.85 * pitch * len(cells),
                height=1.2 * pitch,
                angle=0,
                score=column.pieces[0].box.score,
                cells=tuple(cells),
            )
        )
    return stacks


def _strokes(picture: Picture, x: float, half: float) -> NDArray[np.float64]:
    """For each row of the picture, the strength of the sharpest upright edge near x."""
    part = picture[:, max(0, round(x - half)) : round(x + half) + 1]
    edges = abs(cv2.Sobel(cv2.cvtColor(part, cv2.COLOR_RGB2GRAY), cv2.CV_32F, 1, 0)).max(axis=1)
    return np.convolve(edges**2, np.ones(3), "same")


def _cuts(rows: range, strokes: NDArray[np.float64], pitch: float) -> tuple[float, float]:
    """The mean strength of the strokes that the best cuts cross, and the first of those cuts."""
    firsts = rows.start - pitch / 2 + np.arange(pitch)
    cuts = firsts[:, None] + pitch * np.arange(max(1, round(len(rows) / pitch)) + 1)
    crossed = strokes.take(cuts.round().astype(int), mode="clip").mean(axis=1)
    return float(crossed.min()), float(firsts[crossed.argmin()])


def _completed(cells: list[float], strokes: NDArray[np.float64], pitch: float) -> list[float]:
    """With the letters at each end that the detector missed."""

    def strength(y: float) -> float:
        inside = pitch / 4 <= y < len(strokes) - pitch / 4
        return float(strokes[int(y - pitch / 4) : int(y + pitch / 4) + 1].mean()) if inside else 0

    least = 0.5 * median(map(strength, cells))
    while strength(cells[0] - pitch) > least:
        cells = [cells[0] - pitch, *cells]
    while strength(cells[-1] + pitch) > least:
        cells = [*cells, cells[-1] + pitch]
    return cells


def _around(stacks: list[Stack]) -> Box:
    size = stacks[0].height
    left, right = stacks[0].x, stacks[-1].x
    top, bottom = min(x.cells[0] for x in stacks), max(x.cells[-1] for x in stacks)
    return Box(
        x=(left + right) / 2,
        y=(top + bottom) / 2,
        length=right - left + size,
        height=bottom - top + size,
        angle=0,
        score=stacks[0].score,
    )


def _is_a_row_of(box: Box, line: Line) -> bool:
    """Letters of neighbouring columns, which the detector joined across."""
    inside = abs(line.box.x - box.x) < box.length / 2 and abs(line.box.y - box.y) < box.height / 2
    return inside and all(len(word) == 1 for word in line.text.split())
