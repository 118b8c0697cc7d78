"""The words in a picture, in the order that a viewer reads them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from memetag.models.decoding import Picture
from memetag.models.detection import Box, find_lines
from memetag.models.last_frame import LastFrame
from memetag.models.lines import Line, low_strip, padded, pieces, strip, width
from memetag.models.network import Array
from memetag.models.ocr_networks import OcrNetworks
from memetag.models.runtime import fingerprint
from memetag.models.stopwatch import Stopwatch

_READING = 3  # raise it when any step from a post's bytes to its text changes what is read

_CLASSIFIER_WIDTH = 192
_COST_OF_A_LINE = 64  # in pixels of width, however short it is
_LEGIBLE = 0.5  # PP-OCR's own bound on a line's mean confidence
_TINY = 16  # a line's height in the picture
_SURE = 0.9
_SURELY_UPRIGHT = 0.97  # read upside down, a line can still reach 0.9


@dataclass(kw_only=True)
class Budget:
    """What is left of the work that one post may cost over all of its frames."""

    searched_pixels: int = 32_000_000  # about 120 large frames, or 400 small ones
    line_pixels: int = 400_000  # the width of all lines read: about 18,000 letters
    unexamined: set[str] = field(default_factory=set)


class Ocr:
    def __init__(self, networks: OcrNetworks) -> None:
        self._networks = networks
        self.fingerprint = fingerprint(networks.fingerprint, _READING)

    def read(self, picture: Picture, budget: Budget, last: LastFrame, watch: Stopwatch) -> str:
        """One line of text for each line in the picture. What is left out is noted in `budget`."""
        with watch.stage("detect"):
            boxes, searched = find_lines(self._networks.detector, picture)
        budget.searched_pixels -= searched
        if not boxes:
            return ""
        with watch.stage("recognise"):
            known = {box: last.reading_of(box, picture) for box in boxes}
            new = _affordable([box for box in boxes if not known[box]], budget)
            fresh = self._right_way_up(picture, self._recognise(picture, new))
            last.readings = [*filter(None, known.values()), *((x, picture) for x in fresh)]
        lines = [line for line, _ in last.readings]
        if _has_unreadable_text(lines, picture):
            budget.unexamined.add("unreadable_text")
        text = _in_reading_order([line for line in lines if _is_text(line)])
        return text if sum(c.isalnum() for c in text) >= 2 else ""

    def _recognise(self, picture: Picture, boxes: list[Box]) -> list[Line]:
        """From low strips, and from full ones where the letters are tiny or come out unsure."""
        quick = self._read(picture, [box for box in boxes if box.height >= _TINY], low_strip)
        lines = {x.box: x for x in quick if x.confidence > _SURE or _is_a_mark(x)}
        careful = self._read(picture, [box for box in boxes if box not in lines], strip)
        lines |= {line.box: line for line in careful}
        return [lines[box] for box in boxes]

    def _read(
        self, picture: Picture, boxes: list[Box], as_strip: Callable[[Picture, Box], Picture]
    ) -> list[Line]:
        cut = [pieces(as_strip(picture, box), self._networks.width_step) for box in boxes]
        steps = iter(self._networks.recogniser([piece for line in cut for piece in line]))
        return [
            self._line(box, [next(steps) for _ in line])
            for box, line in zip(boxes, cut, strict=True)
        ]

    def _line(self, box: Box, outputs: list[Array]) -> Line:
        words, chances = [], []
        for symbol, chance in (steps.T for steps in outputs):
            kept = (symbol != 0) & (np.diff(symbol, prepend=0) != 0)  # CTC: no blanks or repeats
            words += "".join(self._networks.symbols[int(i)] for i in symbol[kept]).split()
            chances += chance[kept].tolist()
        return Line(box=box, text=" ".join(words), confidence=fmean(chances) if words else 0.0)

    def _right_way_up(self, picture: Picture, lines: list[Line]) -> list[Line]:
        """Read the lines that may be upside down again, turned over, and keep the surer reading."""
        doubtful = [line for line in lines if line.confidence < _SURELY_UPRIGHT]
        chances = self._networks.classifier(
            [
                padded(strip(picture, line.box)[:, :_CLASSIFIER_WIDTH], _CLASSIFIER_WIDTH)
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


def _is_a_mark(line: Line) -> bool:
    """Too short to be worth a second reading: most are textures."""
    return len(line.text) < 4 and line.box.length < 2 * line.box.height


def _is_text(line: Line) -> bool:
    """Edges and textures are often read as one mark, or as a Chinese stroke."""
    lone_mark = len(line.text) == 1 and not (line.text.isascii() and line.text.isalnum())
    return line.confidence >= _LEGIBLE and not lone_mark


def _affordable(boxes: list[Box], budget: Budget) -> list[Box]:
    """The lines that the budget covers, largest letters first."""
    kept = []
    for box in sorted(boxes, key=lambda box: -box.height):
        cost = width(box) + _COST_OF_A_LINE
        if cost > budget.line_pixels:
            budget.unexamined.add("lines")
        else:
            budget.line_pixels -= cost
            kept.append(box)
    return kept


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
