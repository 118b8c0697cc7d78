"""Lines in scripts that PP-OCR lacks: which script each is in, and what Tesseract reads there.

PP-OCR gives such a line no text, or Latin look-alikes. Only lines that show a sign of that are
looked at, so a clear Latin line costs nothing here.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib.resources import files
from typing import Self

import cv2
import numpy as np

from memetag.models.images.decoding import Picture
from memetag.models.ocr.english import is_mostly_english
from memetag.models.ocr.ink import WAYS, ink_of, prints, sharpness, with_marks
from memetag.models.ocr.lines import Afford, Box, Line, weight
from memetag.models.ocr.tesseract import Tesseract
from memetag.models.runtime.device import Runtime, fingerprint
from memetag.models.runtime.network import Array, CpuNetwork


@dataclass(frozen=True)
class _Script:
    letters: str = ""  # a pattern for those that Latin lacks
    languages: tuple[str, ...] = ()  # Tesseract's, tried in turn until one reads the line well
    width: float = 1  # Tesseract reads Arabic best when it is narrow


_PP_OCR, _UNREADABLE = _Script(), _Script()
_SCRIPTS = (  # in the order of the network's outputs
    _PP_OCR,  # Latin
    _PP_OCR,  # Chinese and Japanese
    _Script("[\u1ea0-\u1ef9ơưƠƯ]", ("vie",)),
    _Script("[\u0400-\u04ff]", ("rus", "ukr", "srp", "rus+eng")),
    _Script("[\u0370-\u03ff]", ("ell", "ell+eng")),
    _Script("[\u0620-\u06ff]", ("ara", "fas", "urd", "ara+eng"), width=0.8),
    _Script("[\u05d0-\u05ea]", ("heb", "heb+eng")),
    _Script("[\u0900-\u097f]", ("hin", "hin+eng")),
    _Script("[\uac00-\ud7a3]", ("kor", "kor+eng")),
    _Script("[\u0e01-\u0e4e]", ("tha", "tha+eng")),
    _UNREADABLE,  # Tamil, Bengali, Amharic, Georgian and more
)

_WINDOW = 192  # the pixels of a strip that the network judges at a time
_FIRST_LOOK = 5  # heights of a line's middle
_LEAST_SCORE, _LEAST_HEIGHT = 0.78, 14  # of a box
_DOUBTFUL, _PLAUSIBLE = 0.97, 0.85  # PP-OCR's confidence
_POSSIBLE, _LIKELY, _VERY_LIKELY, _CERTAIN = 0.15, 0.5, 0.8, 0.95  # the chance of a script
_BEYOND_DOUBT = 0.997  # for a line that the detector is unsure of
_SHARP = 0.55
_A_FEW_WORDS = 8  # letters
# Tesseract's confidence, which is that in a word's worst letter, and so lower than PP-OCR's.
_GUESSED, _READ, _READ_WELL, _DOUBT = 0.25, 0.55, 0.88, 0.3
_RARER = 0.05  # by which a script's other languages must beat its commonest
_ENGLISH = 0.8  # PP-OCR's confidence from which English words are no accident
_LEGIBLE = 0.7  # what the reader asks of a line
_ACCENTED_OR_GREEK = re.compile("[\u00c0-\u03ff]")
_NO_LOOK_ALIKE = re.compile("[DGJLQRSUVdfgjlqs]")  # of a Greek or Cyrillic letter
_SECONDS_TO_LOOK, _SECONDS_TO_PRINT, _SECONDS_TO_READ = 6e-6, 2e-5, 4e-5  # for each column
_LONGEST, _LONGEST_LOOK = 4000, 8000  # columns for Tesseract, and for the networks
_USUAL_ROWS = 24  # Tesseract enlarges a lower image, and then takes longer


@dataclass(frozen=True, eq=False)
class _Look:
    """What the two networks make of a line."""

    line: Line
    ink: Array
    chances: Array  # of each script

    @property
    def foreign(self) -> float:
        return float(1 - self.chances[:2].sum())

    @property
    def is_clear(self) -> bool:
        """Whether it is plainly writing in another script, and no ornament or row of icons."""
        crisp = self.line.box.score > 0.88 and sharpness(self.ink) > _SHARP
        return self.foreign > (0.9 if crisp else 0.99)


class Scripts:
    def __init__(self, runtime: Runtime) -> None:
        weights = [
            (files(__package__) / f"weights/{x}.onnx").read_bytes() for x in ("ink", "script")
        ]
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
        looks = (self._look(picture, x, afford) for x in lines if _may_be_foreign(x))
        foreign = {x: new for x in looks if x and (new := self._read(picture, x, afford))}
        read = {x.line: new for x, new in foreign.items() if new.confidence >= _READ}
        rest = as_latin([line for line in lines if line not in read])
        unread = False
        for look, guess in foreign.items():
            old = look.line
            if old in read or (unread and guess.confidence < _GUESSED):
                continue
            if old.confidence > _ENGLISH and is_mostly_english(old.text):
                continue
            if not (look.is_clear or read) and _is_scenery(old, rest, picture):
                continue
            there = [line for line in rest if _overlap(line.box, old.box)]
            if any(x not in lines and x.confidence > 0.95 and len(x.text) > 2 for x in there):
                continue
            unread = True
            if guess.confidence >= _GUESSED:
                rest = [x for x in rest if x not in there or (x in lines and x != old)]
                rest.append(replace(guess, confidence=_LEGIBLE))
        return [*read.values(), *rest], unread

    def _look(self, picture: Picture, line: Line, afford: Afford) -> _Look | None:
        """None if it is in one of PP-OCR's scripts."""
        for part in dict.fromkeys([line.box.middle(_FIRST_LOOK), line.box]):
            columns = max(_WINDOW, part.strip_width)
            if columns > _LONGEST_LOOK:  # so its middle has to do
                break
            if not afford(part.cutting_seconds + _SECONDS_TO_LOOK * columns):
                return None
            ink = ink_of(self._ink, with_marks(part).strip(picture))
            repeated = ink.take(range(max(_WINDOW, ink.shape[1])), axis=1, mode="wrap")
            look = _Look(line, ink, self._script([repeated])[0].mean(axis=1))
            if look.foreign < (_LIKELY if _is_suspect(line) else _VERY_LIKELY):
                return None
        return look

    def _read(self, picture: Picture, look: _Look, afford: Afford) -> Line | None:
        """None if PP-OCR's reading is to stand. Under `_READ` if it cannot be read."""
        line, foreign = look.line, look.foreign
        best = self._best_reading(picture, look, afford)
        if _is_suspect(line) and look.chances[-1] > _LIKELY and best.confidence < _READ:
            return best
        unproven = foreign < _CERTAIN and not look.is_clear
        if _is_plausible(line) and unproven and best.confidence < _LEGIBLE:
            return None
        if foreign < _VERY_LIKELY and _READ <= best.confidence < _LEGIBLE:
            return replace(best, confidence=_GUESSED)  # it may be Latin that is upside down
        if best.confidence >= _READ:
            return replace(best, confidence=max(best.confidence, _LEGIBLE))
        if _is_prominent(line.box):
            return best if foreign > _VERY_LIKELY else None
        return best if foreign > _BEYOND_DOUBT and sharpness(look.ink) > _SHARP else None

    def _best_reading(self, picture: Picture, look: _Look, afford: Afford) -> Line:
        box, chances = look.line.box, look.chances / look.foreign
        best = Line(box=box, text="", confidence=0)
        to_print = box.cutting_seconds + _SECONDS_TO_PRINT * box.strip_width
        if box.strip_width > _LONGEST or not (attempts := _attempts(chances)):
            return best
        if not afford(to_print):
            return best
        shown = prints(self._ink, picture, with_marks(box), look.ink)
        for tried, (script, language, way) in enumerate(attempts):
            hopeless = tried >= WAYS and best.confidence < _GUESSED and not look.is_clear
            image = cv2.resize(shown[way], None, None, script.width, 1, cv2.INTER_CUBIC)
            width = image.shape[1] * max(1, _USUAL_ROWS / len(image)) ** 2
            cost = _SECONDS_TO_READ * width * len(language.split("+"))
            if best.confidence >= _READ_WELL or hopeless or not afford(cost):
                break
            text, confidence = self._tesseract.read(image, language)
            # An unlikely script has to read better, and so has a mix with English, which fits more.
            confidence -= _DOUBT * (1 - chances[_SCRIPTS.index(script)] + ("+" in language) / 2)
            confidence -= _RARER * (language in script.languages[1:-1])
            if confidence > best.confidence and _fits(text, script, look.line):
                best = Line(box=box, text=text, confidence=confidence)
        return best


def _attempts(chances: Array) -> list[tuple[_Script, str, int]]:
    """The two likeliest scripts in their commonest language, and then the likelier's others."""
    ranked = [i for i in np.argsort(-chances, kind="stable") if _SCRIPTS[i] is not _PP_OCR]
    scripts = [_SCRIPTS[i] for i in ranked[:2] if chances[i] >= _POSSIBLE]
    first = [(x, name, way) for x in scripts for name in x.languages[:1] for way in range(WAYS)]
    return first + [(x, name, 0) for x in scripts[:1] for name in x.languages[1:]]


def _is_scenery(line: Line, lines: list[Line], picture: Picture) -> bool:
    """Whether it may be a logo or a signature beside the real words, or a photo's whole subject."""
    height = line.box.height
    words = (x for x in lines if x != line and x.confidence > 0.95 and x.box.height > height / 3)
    return weight(words) > _A_FEW_WORDS or height > min(picture.shape[:2]) / 2


def _fits(text: str, script: _Script, first: Line) -> bool:
    """Whether it is in the script, and has lost no letter of a sure first reading."""
    enough = len(re.findall(script.letters, text)) >= (1 if "vie" in script.languages else 2)
    before, after = (sum(map(str.isalnum, x)) for x in (first.text, text))
    return enough and (first.confidence < _DOUBTFUL or after >= before)


def _is_plausible(line: Line) -> bool:
    """Whether PP-OCR's reading could be right."""
    return line.confidence > _PLAUSIBLE and not _is_sparse(line)


def _is_suspect(line: Line) -> bool:
    odd = not _is_plausible(line) or bool(_ACCENTED_OR_GREEK.search(line.text))
    return odd and _is_prominent(line.box)


def _may_be_foreign(line: Line) -> bool:
    box, text = line.box, line.text
    long = box.score >= _LEAST_SCORE and box.length >= 5 * box.height
    word = box.score >= 0.83 and box.height >= 20 and box.length > 1.2 * box.height
    if box.height < _LEAST_HEIGHT or not (long or word):
        return False
    if not _is_plausible(line) or _ACCENTED_OR_GREEK.search(text):
        return True
    if len(text) < 4:
        return False
    look_alikes = sum(map(str.isalpha, text)) > 3 and not _NO_LOOK_ALIKE.search(text)
    return _is_prominent(box) and (line.confidence < _DOUBTFUL or look_alikes)


def _is_sparse(line: Line) -> bool:
    """PP-OCR leaves out the letters that it lacks, and is then sure of the rest."""
    return len(line.text) < 0.8 * line.box.length / line.box.height


def _is_prominent(box: Box) -> bool:
    """Not a texture, nor a sign far in the background."""
    least = 0.83 if box.length > 3 * box.height else 0.87
    return box.score >= least and box.height >= 20 and box.length > 1.2 * box.height


def _overlap(a: Box, b: Box) -> bool:
    return all(
        math.fabs(p - q) < max(r, s)
        for p, q, r, s in zip((a.x, a.y), (b.x, b.y), a.reach, b.reach, strict=True)
    )
