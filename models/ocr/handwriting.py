"""Joined-up writing, whose narrow letters the recogniser takes for one another."""

import re
from dataclasses import dataclass, replace
from difflib import SequenceMatcher

from memetag.models.images.decoding import Picture
from memetag.models.ocr.english import ranks
from memetag.models.ocr.lines import Box, Line, Read, weight

_DOUBTFUL, _ILLEGIBLE = 0.98, 0.9
_LEAST_HEIGHT = 36
_MOST_LINES = 8
_WIDER = 1.5
# What a letter that was read may really be.
_LOOKS_LIKE = {
    "h": ["r"],
    "k": ["r"],
    "n": ["m", "r", "u"],
    "nn": ["mm", "m"],
    "u": ["n"],
    "s": ["g"],
    "c": ["o", "e"],
    "a": ["o"],
    "o": ["a"],
    "l": ["b", "t"],
}
_WORD = re.compile(r"\b[A-Za-z][a-z]{2,19}\b")


@dataclass(frozen=True, kw_only=True)
class _Widened(Box):
    original: Box

    def cut_from(self, picture: Picture) -> Picture:
        return self.original.cut_from(picture)


def with_handwriting(picture: Picture, lines: list[Line], read: Read) -> tuple[list[Line], bool]:
    """The lines, with large doubtful ones read again, and whether one of them is a mere guess."""
    doubtful = [line for line in lines if _may_be_handwritten(line, picture)][:_MOST_LINES]
    boxes = {_widened(line.box): line for line in doubtful}
    better, unread = {}, False
    for box, wide in read(list(boxes)).items():
        first = boxes[box]
        # Slang, slurs and other languages are unknown too. What is read twice stays as it is.
        twice = set(_WORD.findall(first.text)) & set(_WORD.findall(wide.text))
        readings = (
            replace(line, box=first.box, text=_corrected(line.text, twice))
            for line in (first, wide)
            if weight([line]) > 0.7 * weight([first])
        )
        best = max(readings, key=lambda line: (-len(_unknown(line.text)), line.confidence))
        if len(_unknown(best.text)) < len(_unknown(first.text)):
            better[first] = best
        agreed = SequenceMatcher(None, first.text, wide.text).ratio() > 0.9
        unread |= bool(_unknown(best.text)) and best.confidence < _ILLEGIBLE and not agreed
    return [better.get(line, line) for line in lines], unread


def _may_be_handwritten(line: Line, picture: Picture) -> bool:
    box, text = line.box, line.text
    large = (
        bool(box.core.size)
        and box.height >= _LEAST_HEIGHT
        and box.length > min(picture.shape[:2]) / 5
    )
    small_letters = text.isascii() and 2 * sum(map(str.islower, text)) > len(text)
    return large and small_letters and 0.7 < line.confidence < _DOUBTFUL and bool(_unknown(text))


def _widened(box: Box) -> Box:
    return _Widened(
        x=box.x,
        y=box.y,
        length=_WIDER * box.length,
        height=box.height,
        angle=box.angle,
        score=box.score,
        original=box,
    )


def _unknown(text: str) -> list[str]:
    return [word for word in _WORD.findall(text) if word.lower() not in ranks()]


def _corrected(text: str, sure: set[str]) -> str:
    return _WORD.sub(lambda found: found[0] if found[0] in sure else _nearest(found[0]), text)


def _nearest(word: str) -> str:
    """The commonest English word that is the fewest look-alike letters away, and at most two."""
    if word.lower() in ranks():
        return word
    spellings = {word}
    for _ in range(2 if len(word) > 4 else 1):
        spellings = {
            x[: found.start()] + meant + x[found.end() :]
            for x in spellings
            for seen, options in _LOOKS_LIKE.items()
            for found in re.finditer(seen, x)
            for meant in options
        }
        if known := [x for x in spellings if x.lower() in ranks()]:
            return min(known, key=lambda x: ranks()[x.lower()])
    return word
