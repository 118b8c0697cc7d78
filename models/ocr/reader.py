"""The words in a picture, in the order that a viewer reads them."""

from functools import partial
from typing import Self

from memetag.models.budget import Budget
from memetag.models.images.decoding import Picture
from memetag.models.job import Stopwatch
from memetag.models.ocr.curves import with_curves
from memetag.models.ocr.detection import find_in_band, find_lines
from memetag.models.ocr.english import reads_as_english
from memetag.models.ocr.handwriting import with_handwriting
from memetag.models.ocr.layout import SECONDS_FOR_EACH_LINE, in_reading_order
from memetag.models.ocr.lines import HEIGHT, Afford, Box, LastFrame, Line, is_new, padded, pieces
from memetag.models.ocr.mirrors import with_mirrors
from memetag.models.ocr.networks import OcrNetworks
from memetag.models.ocr.scripts import Scripts
from memetag.models.ocr.spelling import spell
from memetag.models.ocr.stacks import Stack, is_latin_column, with_stacks
from memetag.models.runtime.device import Runtime, fingerprint
from memetag.models.runtime.network import Array

_READING = 8  # raise it when any step from a post's bytes to its text changes what is read

_CLASSIFIER_WIDTH = 192
_SECONDS_FOR_EACH_LINE = 1e-3  # in the recogniser however short it is, or in the classifier
_SECONDS_FOR_EACH_PIXEL = 0.45e-6  # of a full strip
_LOW_STRIP_COST = 0.7  # against a full one
_SHARE_FOR_LINES = 0.8  # of what is left of the budget; the rest is for later frames
_LEGIBLE = 0.5  # PP-OCR's own bound on a line's mean confidence
_TINY = 16  # a line's height in the picture
_SURE = 0.9
_SURELY_UPRIGHT = 0.97  # read upside down, a line can still reach 0.9
_PROBE, _HOPEFUL = 5, 0.75  # the heights of a turned line that are read first, and what they need


class Ocr:
    def __init__(self, networks: OcrNetworks, scripts: Scripts | None = None) -> None:
        """Without `scripts`, it reads only Latin, Chinese and Japanese."""
        self._networks = networks
        self._scripts = scripts
        self.fingerprint = fingerprint(
            networks.fingerprint, scripts and scripts.fingerprint, _READING
        )

    @classmethod
    def load(cls, runtime: Runtime) -> Self:
        return cls(OcrNetworks.load(runtime), Scripts.load(runtime))

    def read(self, picture: Picture, budget: Budget, last: LastFrame, watch: Stopwatch) -> str:
        """Its blocks of text, a blank line apart. What is left out is noted in `budget`."""
        with watch.stage("detect"):
            rows, lines = last.changes(picture)
            found = find_lines(self._networks.detector, picture, rows, budget)
            boxes = [box for box in found if is_new(box, rows, lines)]
        if boxes:
            with watch.stage("recognise"):
                known = {box: last.reading_of(box, picture, budget) for box in boxes}
                keep = (1 - _SHARE_FOR_LINES) * max(0, budget.left)
                afford = partial(budget.afford, name="lines", keep=keep)
                new = sorted((box for box in boxes if not known[box]), key=lambda b: -b.height)
                fresh = list(self._recognise(picture, new, afford).values())
                lines += filter(None, known.values())
                lines += self._in_any_script(picture, fresh, budget, afford)
        last.remember(picture, lines)
        if _has_unreadable_text(lines, picture):
            budget.unexamined.add("unreadable_text")
        budget.spend(len(lines) * SECONDS_FOR_EACH_LINE)
        legible = [line for line in lines if _is_text(line)]
        text = in_reading_order(legible)
        # An animation may show "I" or "A" alone. Most lone letters are textures, and unsure.
        plain = any(x.confidence > 0.95 and x.box.score > 0.7 for x in legible)
        return text if sum(map(str.isalnum, text)) >= (1 if plain else 2) else ""

    def _in_any_script(
        self, picture: Picture, lines: list[Line], budget: Budget, afford: Afford
    ) -> list[Line]:
        # Stacked and mirrored Latin letters would pass for those of other scripts.
        columns = [line for line in lines if is_latin_column(line)]
        glance = partial(self._read, picture, afford=afford, low=True)
        lines = with_mirrors(picture, [x for x in lines if not is_latin_column(x)], glance)
        mirrored = [line for line in lines if line.box.mirrored]
        lines = [line for line in lines if not line.box.mirrored]

        def as_latin(lines: list[Line]) -> list[Line]:
            upright = self._right_way_up(picture, lines + columns, afford)
            return mirrored + self._in_any_layout(picture, upright, budget, afford)

        if not self._scripts:
            return as_latin(lines)
        lines, unread = self._scripts.read(picture, lines, afford, as_latin)
        if unread:
            budget.unexamined.add("unreadable_text")
        return lines

    def _in_any_layout(
        self, picture: Picture, lines: list[Line], budget: Budget, afford: Afford
    ) -> list[Line]:
        """Each step looks again only at lines that show a sign of its layout."""
        read = partial(self._recognise, picture, afford=afford)
        glance = partial(self._read, picture, afford=afford, low=True)
        search = partial(find_in_band, self._networks.detector, budget=budget)
        lines, stack_unread = with_stacks(picture, lines, read, afford)
        lines, curve_unread = with_curves(picture, lines, search, glance)
        lines, hand_unread = with_handwriting(picture, lines, read)
        if stack_unread or curve_unread or hand_unread:
            budget.unexamined.add("unreadable_text")
        return lines

    def _recognise(self, picture: Picture, boxes: list[Box], afford: Afford) -> dict[Box, Line]:
        """From low strips, and from full ones where the letters are tiny or come out unsure.

        Lines that the budget does not cover are left out, from the end of `boxes`.
        """
        large = [box for box in boxes if box.height >= _TINY]
        lines = self._read(picture, large, afford, low=True)
        sure = {box for box, x in lines.items() if x.confidence > _SURE or _is_a_mark(x)}
        lines |= self._read(picture, [box for box in boxes if box not in sure], afford, low=False)
        return {box: lines[box] for box in boxes if box in lines}

    def _read(
        self, picture: Picture, boxes: list[Box], afford: Afford, *, low: bool
    ) -> dict[Box, Line]:
        as_strip, share = (Box.low_strip, _LOW_STRIP_COST) if low else (Box.strip, 1)
        boxes = [box for box in boxes if afford(box.cutting_seconds + share * _read_seconds(box))]
        cut = [pieces(as_strip(box, picture)) for box in boxes]
        network = self._networks.first_reader if low else self._networks.recogniser
        steps = iter(network([piece for line in cut for piece in line]))
        return {
            box: self._line(box, [next(steps) for _ in line])
            for box, line in zip(boxes, cut, strict=True)
        }

    def _line(self, box: Box, outputs: list[Array]) -> Line:
        text, confidence = spell(outputs, self._networks.symbols, evenly=isinstance(box, Stack))
        return Line(box=box, text=text, confidence=confidence)

    def _right_way_up(self, picture: Picture, lines: list[Line], afford: Afford) -> list[Line]:
        """Read the lines that may be upside down again, turned over, and keep the surer reading."""
        doubtful = [
            line
            for line in lines
            if _may_be_upside_down(line)
            and afford(line.box.cutting_seconds + _SECONDS_FOR_EACH_LINE)
        ]
        starts = (line.box.strip(picture)[:, :_CLASSIFIER_WIDTH] for line in doubtful)
        chances = self._networks.classifier([padded(x, _CLASSIFIER_WIDTH) for x in starts])
        suspects = [line for line, (_, over) in zip(doubtful, chances, strict=True) if over > 0.5]
        parts = {line.box.turned_over().middle(_PROBE): line for line in suspects}
        probes = self._read(picture, list(parts), afford, low=True)
        hopeful = [parts[part] for part, probe in probes.items() if probe.confidence > _HOPEFUL]
        turned = self._turned(picture, hopeful, afford, by=0.02)
        # Capitals can read well either way ("NOW" and "MON"), and then follow their neighbours.
        if any(len(line.text) > 5 and line.confidence > 0.95 for line in turned.values()):
            turned |= self._turned(
                picture, [x for x in lines if x not in turned], afford, by=-0.005
            )
        return [turned.get(line, line) for line in lines]

    def _turned(
        self, picture: Picture, lines: list[Line], afford: Afford, *, by: float
    ) -> dict[Line, Line]:
        before = {line.box.turned_over(): line for line in lines}
        return {
            before[box]: new
            for box, new in self._recognise(picture, list(before), afford).items()
            if len(new.text) > 2 and new.confidence > max(0.85, before[box].confidence + by)
        }


def _read_seconds(box: Box) -> float:
    return _SECONDS_FOR_EACH_LINE + HEIGHT * box.strip_width * _SECONDS_FOR_EACH_PIXEL


def _may_be_upside_down(line: Line) -> bool:
    """Not a faint box, nor one with no room for a word: most are textures."""
    word = line.box.score > 0.6 and line.box.length > 1.2 * line.box.height
    return word and line.confidence < _SURELY_UPRIGHT and not reads_as_english(line)


def _is_a_mark(line: Line) -> bool:
    """Too short to be worth a second reading: most are textures."""
    return len(line.text) < 4 and line.box.length < 2 * line.box.height


def _is_text(line: Line) -> bool:
    """Edges and textures are often read as one mark, or as a Chinese stroke."""
    lone_mark = len(line.text) == 1 and not (line.text.isascii() and line.text.isalnum())
    return line.confidence >= _LEGIBLE and not lone_mark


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
