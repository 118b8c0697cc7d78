"""The words in a picture, in the order that a viewer reads them."""

from dataclasses import dataclass, field
from statistics import fmean

import cv2
import numpy as np

from memetag.models.decoding import Picture, resize
from memetag.models.detection import Box, find_lines
from memetag.models.network import Array
from memetag.models.ocr_networks import OcrNetworks
from memetag.models.runtime import fingerprint
from memetag.models.stopwatch import Stopwatch

_READING = 1  # raise it when decoding, detection or this file changes what is read

_LINE_HEIGHT = 48  # the recogniser's
_WIDTH_STEP = 16  # lines are padded to a multiple of this, so that a GPU finds equal shapes
_LONGEST_PIECE = 1600
_CLASSIFIER_WIDTH = 192
_COST_OF_A_LINE = 64  # in pixels of width, however short it is
_LEGIBLE = 0.5  # PP-OCR's own bound on a line's mean confidence
_SURELY_UPRIGHT = 0.97  # read upside down, a line can still reach 0.9


@dataclass(kw_only=True)
class Budget:
    """What is left of the work that one post may cost over all of its frames, and what it saves."""

    searched_pixels: int = 32_000_000  # about 120 large frames, or 400 small ones
    line_pixels: int = 400_000  # the width of all lines read: about 18,000 letters
    unexamined: set[str] = field(default_factory=set)
    last_frame: "list[tuple[Line, Picture]]" = field(default_factory=list)  # as each line was read


@dataclass(frozen=True, kw_only=True)
class Line:
    box: Box
    text: str
    confidence: float


class Ocr:
    def __init__(self, networks: OcrNetworks) -> None:
        self._networks = networks
        self.fingerprint = fingerprint(networks.fingerprint, _READING)

    def read(self, picture: Picture, budget: Budget, watch: Stopwatch) -> str:
        """One line of text for each line in the picture. What is left out is noted in `budget`."""
        with watch.stage("detect"):
            boxes, searched = find_lines(self._networks.detector, picture)
        budget.searched_pixels -= searched
        if not boxes:
            return ""
        with watch.stage("recognise"):
            # An animation's caption is read once, however its background moves.
            known = {box: _seen_before(box, picture, budget) for box in boxes}
            new = _affordable([box for box in boxes if not known[box]], budget)
            fresh = self._right_way_up(picture, self._recognise(picture, new))
            budget.last_frame = [*filter(None, known.values()), *((x, picture) for x in fresh)]
        lines = [line for line, _ in budget.last_frame]
        if _has_unreadable_text(lines, picture):
            budget.unexamined.add("unreadable_text")
        text = _in_reading_order([line for line in lines if _is_text(line)])
        return text if sum(c.isalnum() for c in text) >= 2 else ""

    def _recognise(self, picture: Picture, boxes: list[Box]) -> list[Line]:
        pieces = [_pieces(_strip(picture, box)) for box in boxes]
        steps = iter(self._networks.recogniser([piece for line in pieces for piece in line]))
        return [
            self._line(box, [next(steps) for _ in line])
            for box, line in zip(boxes, pieces, strict=True)
        ]

    def _line(self, box: Box, pieces: list[Array]) -> Line:
        words, chances = [], []
        for symbol, chance in (piece.T for piece in pieces):
            kept = (symbol != 0) & (np.diff(symbol, prepend=0) != 0)  # CTC: no blanks or repeats
            words += "".join(self._networks.symbols[int(i)] for i in symbol[kept]).split()
            chances += chance[kept].tolist()
        return Line(box=box, text=" ".join(words), confidence=fmean(chances) if words else 0.0)

    def _right_way_up(self, picture: Picture, lines: list[Line]) -> list[Line]:
        """Read the lines that may be upside down again, turned over, and keep the surer reading."""
        doubtful = [line for line in lines if line.confidence < _SURELY_UPRIGHT]
        chances = self._networks.classifier(
            [
                _padded(_strip(picture, line.box)[:, :_CLASSIFIER_WIDTH], _CLASSIFIER_WIDTH)
                for line in doubtful
            ]
        )
        suspects = [line for line, (_, over) in zip(doubtful, chances, strict=True) if over > 0.5]
        turned = self._turned(picture, suspects, by=0.02)
        # Capitals can read well either way ("NOW" and "MON"), and then follow their neighbours.
        if any(len(line.text) > 5 and line.confidence > 0.95 for line in turned.values()):
            turned |= self._turned(picture, [x for x in lines if x not in turned], by=-0.005)
        return [turned.get(line, line) for line in lines]

    def _turned(self, picture: Picture, lines: list[Line], *, by: float) -> dict[Line, Line]:
        again = self._recognise(picture, [line.box.turned_over() for line in lines])
        return {
            old: new
            for old, new in zip(lines, again, strict=True)
            if len(new.text) > 2 and new.confidence > max(0.85, old.confidence + by)
        }


def _seen_before(box: Box, picture: Picture, budget: Budget) -> tuple[Line, Picture] | None:
    for line, earlier in budget.last_frame:
        old = line.box
        moved = max(abs(old.x - box.x), abs(old.y - box.y), abs(old.length - box.length) / 2)
        if moved < old.height / 5 and earlier.shape == picture.shape:
            return (
                (line, earlier)
                if _same_strokes(_strip(earlier, old), _strip(picture, old))
                else None
            )
    return None


def _same_strokes(first: Picture, second: Picture) -> bool:
    """Whether the strongest edges in each, which are the letters', are edges in the other too."""
    a, b = (
        cv2.morphologyEx(strip, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)).max(axis=2)
        for strip in (first, second)
    )
    strong_a, strong_b = a > 0.7 * a.max(), b > 0.7 * b.max()
    changed = (strong_a & (b < a // 2)) | (strong_b & (a < b // 2))
    letter = np.ones(_LINE_HEIGHT // 2)
    edges, lost = (np.convolve(x.sum(axis=0), letter) for x in (strong_a | strong_b, changed))
    return bool((lost <= 0.03 * edges + 1).all())


def _is_text(line: Line) -> bool:
    """Edges and textures are often read as one mark, or as a Chinese stroke."""
    lone_mark = len(line.text) == 1 and not (line.text.isascii() and line.text.isalnum())
    return line.confidence >= _LEGIBLE and not lone_mark


def _width(box: Box) -> int:
    return max(_WIDTH_STEP, round(_LINE_HEIGHT * box.length / box.height))


def _affordable(boxes: list[Box], budget: Budget) -> list[Box]:
    """The lines that the budget covers, largest letters first."""
    kept = []
    for box in sorted(boxes, key=lambda box: -box.height):
        cost = _width(box) + _COST_OF_A_LINE
        if cost > budget.line_pixels:
            budget.unexamined.add("lines")
        else:
            budget.line_pixels -= cost
            kept.append(box)
    return kept


def _strip(picture: Picture, box: Box) -> Picture:
    return resize(box.cut_from(picture), _width(box), _LINE_HEIGHT)


def _padded(strip: Picture, step: int) -> Picture:
    return np.pad(strip, ((0, 0), (0, -strip.shape[1] % step), (0, 0)), constant_values=128)


def _pieces(strip: Picture) -> list[Picture]:
    """The recogniser's cost grows with the square of a line's width: cut long ones at a gap."""
    pieces = []
    while strip.shape[1] > _LONGEST_PIECE + 4 * _LINE_HEIGHT:
        start = _LONGEST_PIECE - 4 * _LINE_HEIGHT
        ink = strip[:, start:_LONGEST_PIECE].std(axis=0).sum(axis=1)
        cut = start + int(np.convolve(ink, np.ones(8), "valid").argmin()) + 1
        pieces.append(strip[:, :cut])
        strip = strip[:, cut:]
    return [_padded(piece, _WIDTH_STEP) for piece in [*pieces, strip]]


def _has_unreadable_text(lines: list[Line], picture: Picture) -> bool:
    """Whether a caption, or most of what is clearly text and large enough, came out as noise."""
    clear = [
        line
        for line in lines
        if line.box.score >= 0.8
        and line.box.height >= 20
        and line.box.length >= 4 * line.box.height
    ]
    # Even wide letters come at more than one for each line height.
    unread = [
        line
        for line in clear
        if line.confidence < 0.7 or len(line.text) < 0.6 * line.box.length / line.box.height
    ]
    # A caption spans its picture; a shop's sign in the background does not.
    span, tallest = picture.shape[1] / 2, max((line.box.height for line in clear), default=0)
    if any(line.box.length > span and line.box.height > tallest / 2 for line in unread):
        return True
    return sum(line.box.length for line in unread) > span and _area(unread) > _area(lines) / 2


def _area(lines: list[Line]) -> float:
    return sum(line.box.length * line.box.height for line in lines)


def _in_reading_order(lines: list[Line]) -> str:
    """Top to bottom and left to right, as seen with the bulk of the text upright."""
    bulk = np.array([len(line.text) * np.exp(1j * line.box.angle) for line in lines]).sum()
    upright = np.exp(-1j * np.angle(bulk))
    placed = [(complex(line.box.x, line.box.y) * upright, line) for line in lines]
    rows: list[list[tuple[complex, Line]]] = []
    for place, line in sorted(placed, key=lambda pair: pair[0].imag):
        if rows and place.imag - rows[-1][0][0].imag < line.box.height / 3:
            rows[-1].append((place, line))
        else:
            rows.append([(place, line)])
    return "\n".join(
        " ".join(line.text for _, line in sorted(row, key=lambda pair: pair[0].real))
        for row in rows
    )
