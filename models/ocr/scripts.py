"""Lines in scripts that PP-OCR lacks: which script each is in, and what Tesseract reads there.

PP-OCR gives such a line no text, or Latin look-alikes. Only lines that show a sign of that are
looked at, so a clear Latin line costs nothing here.
"""

import math
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib.resources import files
from typing import Self

import numpy as np

from memetag.models.images.decoding import Picture
from memetag.models.ocr.ink import as_print, ink_of
from memetag.models.ocr.lines import Box, Line
from memetag.models.ocr.tesseract import Tesseract
from memetag.models.runtime.device import Runtime, fingerprint
from memetag.models.runtime.network import CpuNetwork


@dataclass(frozen=True)
class _Script:
    letters: str = ""  # a pattern for those that Latin lacks
    languages: tuple[str, ...] = ()  # Tesseract's, tried in turn until one reads the line well


_PP_OCR, _UNREADABLE = _Script(), _Script("(?!)")
_SCRIPTS = (  # in the order of the network's outputs
    _PP_OCR,  # Latin
    _PP_OCR,  # Chinese and Japanese
    _Script("[\u1ea0-\u1ef9ơưƠƯ]", ("vie",)),
    _Script("[\u0400-\u04ff]", ("rus", "ukr", "srp", "rus+eng")),
    _Script("[\u0370-\u03ff]", ("ell", "ell+eng")),
    _Script("[\u0620-\u06ff]", ("ara", "fas", "urd", "ara+eng")),
    _Script("[\u05d0-\u05ea]", ("heb", "heb+eng")),
    _Script("[\u0900-\u097f]", ("hin", "hin+eng")),
    _Script("[\uac00-\ud7a3]", ("kor", "kor+eng")),
    _Script("[\u0e01-\u0e4e]", ("tha", "tha+eng")),
    _UNREADABLE,  # Tamil, Bengali, Amharic, Georgian and more
)

_WINDOW = 192  # the pixels of a strip that the network judges at a time
_FIRST_LOOK = 6  # heights of a line's middle
_LEAST_SCORE, _LEAST_HEIGHT = 0.75, 14  # of a box
_DOUBTFUL, _PLAUSIBLE = 0.97, 0.85  # PP-OCR's confidence
_POSSIBLE, _LIKELY, _CERTAIN = 0.15, 0.5, 0.95  # the chance of a script
_GUESSED, _READ, _READ_WELL = 0.5, 0.7, 0.85  # Tesseract's confidence
_NO_LOOK_ALIKE = re.compile("[DGJLQSVdfgjlq]")  # of a Greek or Cyrillic letter
_SECONDS_FOR_EACH_COLUMN = 8e-6, 7e-5  # of a strip: in the two networks, and in Tesseract
_LONGEST = 4000  # columns

Afford = Callable[[float], bool]  # spends these seconds, if the budget has them


class Scripts:
    def __init__(self, runtime: Runtime) -> None:
        weights = [(files(__package__) / f"weights/{x}.onnx").read_bytes() for x in ("ink", "script")]
        self._ink, self._script = map(CpuNetwork, weights)
        languages = {x for script in _SCRIPTS for mix in script.languages for x in mix.split("+")}
        self._tesseract = Tesseract(runtime, languages)
        self.fingerprint = fingerprint(self._tesseract.fingerprint, *weights)

    @classmethod
    @lru_cache(maxsize=1)
    def load(cls, runtime: Runtime) -> Self:
        return cls(runtime)

    def read(
        self,
        picture: Picture,
        lines: list[Line],
        afford: Afford,
        as_latin: Callable[[list[Line]], list[Line]],
    ) -> tuple[list[Line], bool]:
        """The lines as they read best, and whether one that is plain to see stays unread.

        `as_latin` gets those that were not read here: they may be turned, mirrored or curved.
        """
        found = {x: self._read(picture, x, afford) for x in lines if _may_be_foreign(x)}
        foreign = {old: new for old, new in found.items() if new}
        read = {old: new for old, new in foreign.items() if new.confidence >= _READ}
        rest = as_latin([line for line in lines if line not in read])
        unread = False
        for old, guess in foreign.items():
            if old in read:
                continue
            there = [line for line in rest if _overlap(line.box, old.box)]
            if any(x not in lines and x.confidence > 0.95 and len(x.text) > 2 for x in there):
                continue
            unread |= _is_prominent(old.box, picture)
            if guess.confidence >= _GUESSED:
                rest = [x for x in rest if x not in there or (x in lines and x != old)] + [guess]
        return [*read.values(), *rest], unread

    def _read(self, picture: Picture, line: Line, afford: Afford) -> Line | None:
        """None if it is in one of PP-OCR's scripts. With no text if it cannot be read."""
        box = line.box
        middle = replace(box, length=min(box.length, _FIRST_LOOK * box.height))
        to_look, to_read = _SECONDS_FOR_EACH_COLUMN
        plausible = line.confidence > _PLAUSIBLE and not _is_sparse(line)
        for part in dict.fromkeys([middle, box] if plausible else [box]):
            if not afford(part.cutting_seconds + to_look * max(_WINDOW, part.strip_width)):
                return None
            ink = ink_of(self._ink, picture, part)
            repeated = ink.take(range(max(_WINDOW, ink.shape[1])), axis=1, mode="wrap")
            chances = self._script([repeated])[0].mean(axis=1)
            if (foreign := 1 - chances[:2].sum()) < (_LIKELY if plausible else _POSSIBLE):
                return None
        best, printed = Line(box=box, text="", confidence=0), as_print(ink)
        likeliest = [i for i in np.argsort(-chances) if _SCRIPTS[i] is not _PP_OCR][:2]
        for i in likeliest:
            if chances[i] < _POSSIBLE * foreign or chances[-1] > 0.9:
                break
            for language in _SCRIPTS[i].languages:
                cost = to_read * ink.shape[1] * len(language.split("+"))
                if best.confidence < _READ_WELL and ink.shape[1] < _LONGEST and afford(cost):
                    text, confidence = self._tesseract.read(printed, language)
                    if confidence > best.confidence and re.search(_SCRIPTS[i].letters, text):
                        best = Line(box=box, text=text, confidence=confidence)
        if best.confidence >= (_READ_WELL if foreign < _LIKELY else _READ):
            return best
        return best if foreign > (_CERTAIN if plausible else _LIKELY) else None


def _may_be_foreign(line: Line) -> bool:
    box, text = line.box, line.text
    if box.score < _LEAST_SCORE or box.height < _LEAST_HEIGHT or box.length < 1.2 * box.height:
        return False
    if line.confidence < _DOUBTFUL or _is_sparse(line):
        return True
    if any(c.isalpha() and unicodedata.name(c, "")[:5] in ("LATIN", "GREEK") for c in text if c > "z"):
        return True
    return sum(map(str.isalpha, text)) > 3 and not _NO_LOOK_ALIKE.search(text)


def _is_sparse(line: Line) -> bool:
    """PP-OCR leaves out the letters that it lacks, and is then sure of the rest."""
    return len(line.text) < 0.8 * line.box.length / line.box.height


def _is_prominent(box: Box, picture: Picture) -> bool:
    """Not a texture, nor a sign far in the background."""
    return box.score >= 0.83 and box.height >= 20


def _overlap(a: Box, b: Box) -> bool:
    return all(
        math.fabs(p - q) < max(r, s)
        for p, q, r, s in zip((a.x, a.y), (b.x, b.y), a.reach, b.reach, strict=True)
    )
