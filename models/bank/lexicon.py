"""Which runs of letters are words. A writer changes a word into another, and OCR seldom does."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from unicodedata import normalize

import regex

from memetag.models.word_lists import bands

Lexicon = Mapping[str, float]  # Zipf frequencies: 3 is once in a million words, 6 once in 1,000

_LANGUAGES = ("en", "es", "fr", "de", "pt", "it", "nl", "ru")
_RAREST = 2.0
_RAREST_BY_LENGTH = {1: 6.5, 2: 5.0, 3: 3.3, 4: 3.0, 5: 2.7, 6: 2.4}  # most short runs occur
_RAREST_IN_A_RUN = 4.5
_LONGEST_RUN = 60
_PUNCTUATION = regex.compile(r"(?<=\p{L})[-.,:;!?/]+(?=\p{L})")
_UNREAD = regex.compile(r"[^\p{L}\p{M}\p{N}\p{Extended_Pictographic}\s]+|[\u0300-\u036f\ufe0f©®★]")
_AMONG_LETTERS = regex.compile(r"(?<=\p{L})[01]+|[01]+(?=\p{L})|\b1\b")
_AS_LETTERS = str.maketrans("01", "oi")


def folded(text: str) -> str:
    """Without case, accents and punctuation. OCR cannot tell I from l and 1, or O from 0."""
    plain = _PUNCTUATION.sub(" ", normalize("NFKD", text).casefold())
    plain = _UNREAD.sub("", plain).replace("l", "i")
    return str(_AMONG_LETTERS.sub(lambda digits: digits[0].translate(_AS_LETTERS), plain))


@cache
def lexicons() -> list[Lexicon]:
    found: list[Lexicon] = []
    for language in _LANGUAGES:
        lexicon: dict[str, float] = {}
        for band, words in enumerate(bands(language, round(100 * (9 - _RAREST)))):
            zipf = 9 - band / 100
            for word in folded(" ".join(words)).split():
                if zipf >= _RAREST_BY_LENGTH.get(len(word), _RAREST):
                    lexicon.setdefault(word, zipf)
        found.append(lexicon)
    return found


def lexicon_for(words: Sequence[str]) -> Lexicon | None:
    """The language that has most of the words, if that is over a third of their letters."""
    known = [sum(len(word) for word in words if word in each) for each in lexicons()]
    return lexicons()[known.index(max(known))] if 3 * max(known) > sum(map(len, words)) else None


def is_legible(words: Sequence[str], lexicon: Lexicon | None) -> bool:
    """Whether most of it is words. Other scripts count, as a bad reading seldom gives them."""
    known = (w for w in words if (w in (lexicon or ()) and len(w) > 1) or _is_foreign(w))
    return sum(map(len, known)) > 0.5 * sum(map(len, words))


def frequency(words: Sequence[str], lexicon: Lexicon) -> float:
    """Of the rarest. It is 0 if one is no word, no number, and no run of common words."""
    found = (lexicon.get(word) or _RAREST * _is_run(word, lexicon) for word in words)
    return min(found, default=math.inf)


def _is_foreign(word: str) -> bool:
    return len(word) > 2 and not word.isascii()


def _is_run(word: str, lexicon: Lexicon) -> bool:
    ends = {0}
    for end in range(2, min(len(word), _LONGEST_RUN) + 1):
        if any(end - at > 1 and lexicon.get(word[at:end], 0) >= _RAREST_IN_A_RUN for at in ends):
            ends.add(end)
    return len(word) in ends or word.isdigit()
