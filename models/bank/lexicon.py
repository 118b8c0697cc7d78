"""Which runs of letters are words. A writer changes a word into another, and OCR seldom does."""

import math
from array import array
from bisect import bisect
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from unicodedata import normalize

import regex

from memetag.models.word_lists import bands

_LANGUAGES = ("en", "es", "fr", "de", "pt", "it", "nl", "ru")
_RAREST = 2.0
_RAREST_BY_LENGTH = {1: 6.5, 2: 5.0, 3: 3.3, 4: 3.0, 5: 2.7, 6: 2.4}  # most short runs occur
_RAREST_IN_A_RUN = 4.5
_LONGEST_RUN = 60
_BANDS = 1024  # at most. Each is 0.01 Zipf rarer than the one before, from 9 down.
_PUNCTUATION = regex.compile(r"(?<=\p{L})[-.,:;!?/]+(?=\p{L})|%")
_UNREAD = regex.compile(r"[^\p{L}\p{M}\p{N}\p{Extended_Pictographic}\s]+|[\u0300-\u036f\ufe0f©®★]")
_AMONG_LETTERS = regex.compile(r"(?<=\p{L})[01]+|[01]+(?=\p{L})|\b1\b")
_NUMBER = regex.compile(r"\b\d[\do]*+\b")
_AS_LETTERS = str.maketrans("01", "oi")


def folded(text: str) -> str:
    """Without case, accents and punctuation. OCR cannot tell I from l and 1, or O from 0."""
    plain = _PUNCTUATION.sub(" ", normalize("NFKD", text).casefold())
    plain = _UNREAD.sub("", plain).replace("l", "i")
    plain = _NUMBER.sub(lambda number: number[0].replace("o", "0"), plain)
    return str(_AMONG_LETTERS.sub(lambda digits: digits[0].translate(_AS_LETTERS), plain))


class Lexicon:
    """A language's words, in 8 bytes each: a hash, with the word's band in its lowest bits."""

    def __init__(self, ranked: Iterable[Sequence[str]] = ()) -> None:
        keys = (
            hash(word) & -_BANDS | band
            for band, words in enumerate(ranked)
            for word in folded(" ".join(words)).split()
            if 9 - band / 100 >= _RAREST_BY_LENGTH.get(len(word), _RAREST)
        )
        self._keys = array("q", [*sorted(keys), 2**63 - 1])

    def zipf(self, word: str) -> float:
        """3 is once in a million words, 6 is once in 1,000, and 0 is no word."""
        key = hash(word) & -_BANDS
        band = self._keys[bisect(self._keys, key - 1)] - key
        return 9 - band / 100 if band < _BANDS else 0

    def rarest(self, words: Sequence[str]) -> float:
        """It is 0 if one is no word, no number, and no run of common words."""
        found = (self.zipf(word) or _RAREST * self._is_run(word) for word in words)
        return min(found, default=math.inf)

    def reads(self, words: Sequence[str]) -> bool:
        """Whether most of it is words. Other scripts count, as a bad reading seldom gives them."""
        known = (w for w in words if len(w) > 1 and (self.rarest([w]) or not w[2:].isascii()))
        return 2 * sum(map(len, known)) > sum(map(len, words))

    def _is_run(self, word: str) -> bool:
        ends = {0}
        for end in range(2, min(len(word), _LONGEST_RUN) + 1):
            if any(end - at > 1 and self.zipf(word[at:end]) >= _RAREST_IN_A_RUN for at in ends):
                ends.add(end)
        return len(word) in ends or word.isdigit()


UNKNOWN = Lexicon()


@cache
def lexicons() -> list[Lexicon]:
    return [Lexicon(bands(language, round(100 * (9 - _RAREST)))) for language in _LANGUAGES]


@lru_cache(maxsize=256)  # a post is compared with several entries
def lexicon_for(words: tuple[str, ...]) -> Lexicon:
    """The language that has most of the words, if that is over a third of their letters."""
    known = [sum(len(word) for word in words if each.zipf(word)) for each in lexicons()]
    return lexicons()[known.index(max(known))] if 3 * max(known) > len("".join(words)) else UNKNOWN
