"""Lines into blocks, such as captions, speech bubbles and paragraphs, and blocks into order."""

import cmath
import math
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import Self

from memetag.models.ocr.lines import Line

SECONDS_FOR_EACH_LINE = 1e-4

_SAME_DIRECTION = math.radians(30)
# Distances are in heights of a line's box, which has a margin around the letters.
_SAME_ROW = 0.4  # between centres
_NEXT_ROW = 1.7  # between centres
_WORD_GAP, _WIDE_WORD_GAP = 1.0, 2.5  # the wide one needs a line above or below that spans it
_SIZE_RATIO = 2.2  # letters that differ by more are in different blocks
_LIKE_SIZE = 1.4
_PARAGRAPH = 1.5  # a step between rows, against the steps before and after it
_MOST_NEIGHBOURS = 100  # that a line is compared with, which bounds the work on a sheet of marks


@dataclass(kw_only=True, eq=False, slots=True)
class _Text:
    """A line, a row or a block, as seen with its text upright."""

    text: str
    lines: tuple[Line, ...]
    left: float
    right: float
    top: float
    bottom: float
    y: float = field(init=False)
    height: float = field(init=False)

    def __post_init__(self) -> None:
        self.y, self.height = (self.top + self.bottom) / 2, self.bottom - self.top

    @classmethod
    def of(cls, line: Line, view: "_View") -> Self:
        box = line.box
        centre = complex(box.x, box.y) / view.direction
        y = -centre.imag if view.mirrored else centre.imag
        # A slight tilt must not make a long line as high as its neighbours together.
        sideways = abs(math.sin(box.angle - cmath.phase(view.direction))) > math.sqrt(0.5)
        width, height = (box.height, box.length) if sideways else (box.length, box.height)
        return cls(
            text=line.text,
            lines=(line,),
            left=centre.real - width / 2,
            right=centre.real + width / 2,
            top=y - height / 2,
            bottom=y + height / 2,
        )

    @classmethod
    def joined(cls, parts: Sequence[Self], separator: str) -> Self:
        if len(parts) == 1:
            return parts[0]
        return cls(
            text=separator.join(part.text for part in parts),
            lines=tuple(line for part in parts for line in part.lines),
            left=min(part.left for part in parts),
            right=max(part.right for part in parts),
            top=min(part.top for part in parts),
            bottom=max(part.bottom for part in parts),
        )


@dataclass(frozen=True)
class _View:
    """How to turn the picture so that most of some lines are upright."""

    direction: complex
    mirrored: bool

    @classmethod
    def of(cls, lines: Sequence[Line]) -> Self:
        bulk = sum(cmath.rect(len(line.text) ** 2, line.box.angle) for line in lines)
        longest = max(lines, key=lambda line: len(line.text))
        return cls(cmath.rect(1, cmath.phase(bulk)), longest.box.mirrored)


def in_reading_order(lines: Sequence[Line]) -> str:
    """A block has one row of text on each line, and a blank line follows it."""
    if not lines:
        return ""
    groups = _by_direction(lines)
    view = _View.of(max(groups, key=lambda group: sum(len(line.text) for line in group)))
    blocks = {
        _Text.joined([_Text.of(line, view) for line in block.lines], ""): block.text
        for group in groups
        for block in _blocks(group)
    }
    backwards = _runs_right_to_left("".join(blocks.values()))
    return "\n\n".join(blocks[place] for place in _ordered(list(blocks), backwards))


def _by_direction(lines: Sequence[Line]) -> list[list[Line]]:
    groups: list[list[Line]] = []
    for line in sorted(lines, key=lambda line: -len(line.text)):
        for group in groups:
            turn = math.remainder(line.box.angle - group[0].box.angle, math.tau)
            alike = abs(turn) < _SAME_DIRECTION and line.box.mirrored == group[0].box.mirrored
            if alike or len(line.text) < 3:  # the box of an "I" shows no direction
                group.append(line)
                break
        else:
            groups.append([line])
    return groups


def _blocks(lines: Sequence[Line]) -> Iterator[_Text]:
    """A block ends where it forks, as a heading does above two columns."""
    view = _View.of(lines)
    rows = _rows([_Text.of(line, view) for line in lines])
    above, below = _neighbours(rows)
    above, below = ({a: _of_like_size(a, near[a]) for a in rows} for near in (above, below))
    following = {a: b for a in rows for b in below[a] if below[a] == [b] and above[b] == [a]}
    for first in rows:
        if not any(following.get(row) is first for row in above[first]):
            column = [first]
            while column[-1] in following:
                column.append(following[column[-1]])
            yield from _paragraphs(column)


def _of_like_size(row: _Text, others: list[_Text]) -> list[_Text]:
    """If there are any. So a logo beside a caption's last row does not fork the caption."""
    return [x for x in others if 1 / _LIKE_SIZE < x.height / row.height < _LIKE_SIZE] or others


def _paragraphs(column: list[_Text]) -> Iterator[_Text]:
    steps = [b.y - a.y for a, b in pairwise(column)]
    start = 0
    for i, step in enumerate(steps):
        usual = min(steps[max(0, i - 1) : i + 2])
        if step > _PARAGRAPH * usual and column[i + 1].top > column[i].bottom:
            yield _Text.joined(column[start : i + 1], "\n")
            start = i + 1
    yield _Text.joined(column[start:], "\n")


def _rows(lines: list[_Text]) -> list[_Text]:
    """The detector splits a row at wide gaps. Join its parts, but not across a gutter."""
    pairs = _close_pairs(lines)
    level = [(a, b) for a, b in pairs if b.y - a.y <= _SAME_ROW * min(a.height, b.height)]
    if not level:
        return lines
    above, below = _neighbours(lines)
    row_of = {line: [line] for line in lines}
    for a, b in level:
        if row_of[a] is row_of[b]:
            continue
        near_a, near_b = ({*above[x], *below[x]} for x in (a, b))
        gap = -_shared_width(a, b) / min(a.height, b.height)
        gutter = near_a - near_b and near_b - near_a and gap > 0
        if gap < (_WIDE_WORD_GAP if near_a & near_b else _WORD_GAP) and not gutter:
            row = row_of[a] + row_of[b]
            row_of.update(dict.fromkeys(row, row))
    rows = []
    for row in (row for line, row in row_of.items() if row[0] is line):
        backwards = _runs_right_to_left("".join(part.text for part in row))
        rows.append(_Text.joined(sorted(row, key=lambda part: part.left, reverse=backwards), " "))
    return rows


def _neighbours(texts: list[_Text]) -> tuple[dict[_Text, list[_Text]], dict[_Text, list[_Text]]]:
    """For each, those directly above it and those directly below it."""
    above: dict[_Text, list[_Text]] = defaultdict(list)
    below: dict[_Text, list[_Text]] = defaultdict(list)
    for a, b in _close_pairs(texts):
        height = min(a.height, b.height)
        stacked = b.y - a.y > _SAME_ROW * height and _shared_width(a, b) > height / 2
        hiding = (b.y - x.y > _SAME_ROW * height and _shared_width(x, b) > 0 for x in below[a])
        if stacked and not any(hiding):
            below[a].append(b)
            above[b].append(a)
    return above, below


def _close_pairs(texts: list[_Text]) -> Iterator[tuple[_Text, _Text]]:
    """Those of like size in the same row or the next, the upper one first."""
    texts = sorted(texts, key=lambda text: text.y)
    for i, a in enumerate(texts):
        for b in islice(texts, i + 1, i + 1 + _MOST_NEIGHBOURS):
            if b.y - a.y > _NEXT_ROW * _SIZE_RATIO * a.height:
                break
            low, high = (a.height, b.height) if a.height < b.height else (b.height, a.height)
            if high < _SIZE_RATIO * low and b.y - a.y < _NEXT_ROW * (low + high) / 2:
                yield a, b


def _shared_width(a: _Text, b: _Text) -> float:
    """Negative for a gap."""
    return min(a.right, b.right) - max(a.left, b.left)


def _ordered(blocks: list[_Text], backwards: bool) -> Iterator[_Text]:
    """As in a comic: bands from the top, and in each band the columns from the side."""
    for band in _split(blocks, lambda block: (block.top, block.bottom)):
        columns = _split(band, lambda block: (block.left, block.right))
        for column in reversed(columns) if backwards else columns:
            for level in _split(column, lambda x: (x.top, x.top + x.lines[0].box.height)):
                yield from sorted(level, key=lambda block: block.left, reverse=backwards)


def _split(blocks: list[_Text], span: Callable[[_Text], tuple[float, float]]) -> list[list[_Text]]:
    """At each gap that no block's letters cross."""
    parts: list[list[_Text]] = []
    reached = -math.inf
    for block in sorted(blocks, key=span):
        start, end = span(block)
        margin = block.lines[0].box.height / 4
        if start + margin > reached:
            parts.append([])
        parts[-1].append(block)
        reached = max(reached, end - margin)
    return parts


def _runs_right_to_left(text: str) -> bool:
    if text.isascii():
        return False
    kinds = [unicodedata.bidirectional(character) for character in text]
    return kinds.count("R") + kinds.count("AL") > kinds.count("L")
