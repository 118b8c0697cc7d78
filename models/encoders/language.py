"""Which language a text is in."""

from collections import defaultdict
from collections.abc import Collection
from heapq import nlargest
from importlib.metadata import version
from pathlib import Path

import numpy as np
import regex
from py3langid.langid import MODEL_FILE, LanguageIdentifier

from memetag.models.encoders.spelling import is_english, plain
from memetag.models.runtime.device import Runtime
from memetag.models.runtime.once import once

_TABLES = ("nb_ptc", "nb_pc", "nb_classes", "tk_nextmove", "tk_output", "tk_row")
_SURE = 0.7
_SIBLINGS = 3
_EXPECTED = 10  # how much likelier an expected language is than its neighbours, before reading
_FEWEST_LATIN_LETTERS = 15  # fewer are as likely to be a name, a brand or a misreading
_FEWEST_OTHER_LETTERS = 3
_NO_LANGUAGE = "zxx"
# One sentence seldom tells these from the language beside them.
_VARIETIES = {"ms": "id", "arz": "ar", "ary": "ar", "yue": "zh", "wuu": "zh", "pcm": "en"}
_LATIN_WORD = regex.compile(r"[!-~\p{Latin}]+")  # scripts without spaces have whole lines as words
_NOT_PROSE = regex.compile(r"[@/\d]|\.(?:com|org|net)\b")
_STRETCHED = regex.compile(r"(\p{L})\1{2,}")  # "staaaay"
_LATIN, _LETTER = regex.compile(r"\p{Latin}"), regex.compile(r"\p{L}")


class Languages:
    """py3langid's model takes half a second and 70 MB to unpack, so it is kept unpacked."""

    def __init__(self, runtime: Runtime) -> None:
        self._folder = runtime.converted(f"languages-{version('py3langid')}", _unpack)
        self._identifier = once(self._load)  # most English needs none

    def of(self, text: str, expected: Collection[str] = ()) -> str | None:
        """A BCP 47 tag, or None if the text is too short or too garbled to tell."""
        prose = _LATIN_WORD.sub(
            lambda word: "" if _NOT_PROSE.search(word[0]) else word[0], plain(text)
        )
        words = " ".join(_STRETCHED.sub(r"\1", prose).split())
        latin = len(_LATIN.findall(words))
        others = len(_LETTER.findall(words)) - latin
        if latin > others and is_english(words):
            return "en"
        if latin < _FEWEST_LATIN_LETTERS and others < max(_FEWEST_OTHER_LETTERS, latin):
            return None
        chances: defaultdict[str, float] = defaultdict(float)
        for variety, chance in self._identifier().rank(words):
            tag = _VARIETIES.get(variety, variety)
            chances[tag] += chance * (_EXPECTED if tag in expected else 1)
        best = max(chances, key=chances.__getitem__)
        # Beside Bosnian and Serbian, Croatian is not clearly Croatian, but it is one of the three.
        unexpected = (
            chances.keys() - {*expected, _NO_LANGUAGE} if expected and best not in expected else ()
        )
        alike = nlargest(_SIBLINGS, (chances[tag] for tag in unexpected or [best]))
        is_sure = sum(alike) > _SURE * sum(chances.values())
        return best if is_sure and best != _NO_LANGUAGE else None

    def _load(self) -> LanguageIdentifier:
        tables = (np.load(self._folder / f"{name}.npy", mmap_mode="r") for name in _TABLES)
        weights, priors, tags, moves, outputs, rows = map(np.asarray, tables)
        # It walks the last three a byte at a time, which is quickest in a memoryview.
        return LanguageIdentifier(
            weights, priors, tags.tolist(), moves.data, outputs.data, True, tk_row=rows.data
        )


def _unpack(folder: Path) -> None:
    identifier = LanguageIdentifier.from_model_file(MODEL_FILE)
    for name in _TABLES:
        np.save(folder / f"{name}.npy", getattr(identifier, name))
