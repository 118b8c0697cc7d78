"""Whether two readings are of the same caption.

One letter can turn a caption round ("can", "can't"), so no share of equal letters is enough.
Two readings are the same only if each difference is of a kind that OCR makes and writers do not.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, NamedTuple
from unicodedata import category, normalize

from rapidfuzz import fuzz, process
from rapidfuzz.distance import LCSseq, Levenshtein

Agreement = Literal["same", "unsure", "different"]

_SAME_SHAPE = str.maketrans("01l58v", "oiisby")
_LOOK_ALIKE = {frozenset(pair) for pair in ("ef", "ce", "co", "cg", "do", "br", "mn", "it", "ij")}
_NARROW = "ij"  # and l, which is folded into i
_LONG_WORD = 6  # in a shorter one, a slip too often spells another word
_LETTERS_FOR_EACH_SLIP = 25
# Small print comes and goes with the picture's size, and icons are read as a letter or two.
_WATERMARK = re.compile(r"\S{1,40}\. ?(com|net|org)$|^@\w+$|^@?[^\W_]+_\w+$|made on imgur$")
_SHORT_WORD = re.compile(r"no|ok|so|go|do|me|my|us|we|he|it|is|am|be|if|or|up|in|jk|\d\d")
_SMALL_PRINT_LETTERS = 30
_SAME_WATERMARK = 70  # percent
_RELATED = 80  # percent of the shorter text that is found in the longer
_RELATED_WITHIN = 500  # letters; that search grows faster than the square of the length


class _Reading(NamedTuple):
    letters: str  # OCR drops and adds spaces and punctuation freely, so there are none
    breaks: frozenset[int]  # where words start and end
    strays: frozenset[int]  # lone marks at a line's ends, as icons and textures are read


def agreement(first: str, second: str) -> Agreement:
    """`unsure` is for a badly read copy and for a slightly changed caption alike."""
    if first == second:
        return "same"
    ours, theirs = _letters(first), _letters(second)
    if ours and ours == theirs:
        return "same"
    if not _related(ours[:_RELATED_WITHIN], theirs[:_RELATED_WITHIN]):
        return "different"
    same = _only_noise(_reading(_caption(first, second)), _reading(_caption(second, first)))
    return "same" if same else "unsure"


def _related(a: str, b: str) -> bool:
    # The first test follows from the second, and is ten times as fast.
    if not (a and b) or LCSseq.similarity(a, b) < min(len(a), len(b)) * _RELATED / (200 - _RELATED):
        return False
    return fuzz.partial_ratio(a, b) >= _RELATED


def _letter(character: str) -> str | None:
    meaningful = character.isalnum() or category(character) == "So"  # emoji, in overlay_text
    return character.translate(_SAME_SHAPE) if meaningful else None


_ASCII = {code: _letter(chr(code)) for code in range(128)}


@lru_cache(maxsize=8192)  # a popular template's captions are compared with post after post
def _letters(text: str) -> str:
    if text.isascii():
        return text.lower().translate(_ASCII)
    return "".join(filter(None, map(_letter, normalize("NFKD", text).casefold())))


def _caption(text: str, other: str) -> str:
    """Without its small print, including what is only recognisable in the other reading."""
    marks = [_letters(m[0]) for line in other.lower().split("\n") if (m := _WATERMARK.search(line))]
    lines = (_WATERMARK.sub("", line) for line in text.lower().split("\n"))
    caption = "\n".join(
        line
        for line in lines
        if not _is_icons(line)
        and not process.extractOne(
            _letters(line), marks, scorer=fuzz.ratio, score_cutoff=_SAME_WATERMARK
        )
    )
    kept = len(_letters(caption))
    return caption if len(_letters(text)) - kept <= min(_SMALL_PRINT_LETTERS, kept) else text


def _is_icons(line: str) -> bool:
    words = re.findall(r"\w+", line)
    short = all(len(word) <= 2 and not _SHORT_WORD.fullmatch(word) for word in words)
    return short and line.isascii()


def _reading(text: str) -> _Reading:
    letters = ""
    breaks, strays = {0}, set[int]()
    latin = sum(map(str.isascii, text)) > 0.8 * len(text)  # in Chinese, one mark is a word
    for line in text.split("\n"):
        words = [word for word in map(_letters, line.split()) if word]
        for position, word in enumerate(words):
            if latin and len(word) == 1 and word.isalnum() and position in (0, len(words) - 1):
                strays.add(len(letters))
            letters += word
            breaks.add(len(letters))
    return _Reading(letters, frozenset(breaks), frozenset(strays))


def _only_noise(a: _Reading, b: _Reading) -> bool:
    differences = list(_differences(a.letters, b.letters))
    if len(differences) > 1 + min(len(a.letters), len(b.letters)) // _LETTERS_FOR_EACH_SLIP:
        return False
    return all(_is_slip(a, x, b, y) or _is_slip(b, y, a, x) for x, y in differences)


def _differences(a: str, b: str) -> Iterator[tuple[range, range]]:
    i = j = 0
    for block in Levenshtein.editops(a, b).as_matching_blocks():
        if (i, j) != (block.a, block.b):
            yield range(i, block.a), range(j, block.b)
        i, j = block.a + block.size, block.b + block.size


def _is_slip(a: _Reading, in_a: range, b: _Reading, in_b: range) -> bool:
    """Whether these letters of `a` are a stray mark, or one that `b` misread or dropped."""
    if in_a and not in_b and a.strays.issuperset(in_a):
        return True
    if len(in_a) != 1 or len(in_b) > 1:
        return False
    at = in_a.start
    # A space in either reading ends the word.
    before = min(_since_break(a, at), _since_break(b, in_b.start))
    after = min(_until_break(a, in_a.stop), _until_break(b, in_b.stop))
    letter = a.letters[at]
    if before + len(in_b) + after < _LONG_WORD or not before:
        return False
    if in_b:
        return {letter, b.letters[in_b.start]} in _LOOK_ALIKE
    if letter == "t":  # it may be that of "can't", with no spaces around it
        return False
    return bool(after) and (letter in _NARROW or letter in a.letters[at - 1] + a.letters[at + 1])


def _since_break(reading: _Reading, position: int) -> int:
    return min(position - x for x in reading.breaks if x <= position)


def _until_break(reading: _Reading, position: int) -> int:
    return min(x - position for x in reading.breaks if x >= position)
