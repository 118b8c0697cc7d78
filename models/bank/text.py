"""Whether two readings are of the same caption.

One word can turn a caption round, so no share of equal letters is enough. The readings are aligned
instead, and each difference is put down either to OCR or to a writer.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, chain, pairwise
from typing import Literal
from unicodedata import category, normalize

from rapidfuzz import fuzz
from rapidfuzz.distance import LCSseq, Levenshtein

Agreement = Literal["same", "unsure", "different"]
_Lines = list[list[str]]  # of words, as `_letters` gives them

_SAME_SHAPE = str.maketrans("01l58v", "oiisby", "★⭐●■")
_LOOK_ALIKE = ("ce", "co", "cg", "g9", "do", "br", "ef", "mn", "ijt")
# These two match letters in their common shapes, so "neyer" is "never".
_SHORT_WORD = re.compile(r"no|ok|so|go|do|me|my|us|we|he|it|is|am|be|if|or|up|in|jk")
# "tt" is from "can't trust". The last form is not captured, so that "plamt" may be "plant".
_NEGATION = re.compile(r"(not?|neyer|ntt|^tt|^un|^dis)|[nm]t")
_WATERMARK = re.compile(
    r"(\S{1,40}\. ?(com|net|org|\w{2,3}/\w+)|^@\w+|^@?[^\W_]+_\w+|made on imgur)$"
)
_STROKES = re.compile(r"[\u3040-\u9fff]")  # textures are often read as Chinese or Japanese
_SAME_WATERMARK = 70  # percent
_MOST_WATERMARKS = 4

# All in letters. More tolerance blocks more copies, and more captions that were changed.
_LONG_WORD = 7  # from here, any letter but the first may be misread
_LETTERS_FOR_EACH_SLIP = 5
_ORDINARY_CAPTION = 200  # up to here, every word counts
_LETTERS_FOR_EACH_GARBLED = 8  # beyond it
_LONGEST_GARBLED = 24  # more in one place is a sentence of its own

_RELATED = 80  # percent of the shorter text that is found in the longer
_RELATED_WITHIN = 500  # letters; that search grows faster than the square of the length


def agreement(first: str, second: str) -> Agreement:
    """`unsure` is for a badly read copy and for a slightly changed caption alike."""
    ours, theirs = _letters(first), _letters(second)
    if first == second or (ours and ours == theirs):
        return "same"
    if not _related(ours[:_RELATED_WITHIN], theirs[:_RELATED_WITHIN]):
        return "different"
    first, second = sorted((first.lower(), second.lower()))  # so that ties fall the same way
    a, b = _caption(first, second), _caption(second, first)
    size = min(len(_joined(a)), len(_joined(b)))
    if 2 * size < min(len(ours), len(theirs)):  # what looked like a watermark is the message
        return "unsure"
    spare = max(0, size - _ORDINARY_CAPTION) // _LETTERS_FOR_EACH_GARBLED
    for x, y in _edits(a, b):
        garbled = Levenshtein.distance(x, y, score_cutoff=_LONGEST_GARBLED)
        spare -= garbled
        if spare < 0 or garbled > _LONGEST_GARBLED or _negated(x, y):
            return "unsure"
    return "same"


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
    """OCR drops and adds spaces and punctuation freely, so there are none."""
    if text.isascii():
        return text.lower().translate(_ASCII)
    return "".join(filter(None, map(_letter, normalize("NFKD", text).casefold())))


def _joined(lines: _Lines) -> str:
    return "".join(chain(*lines))


def _caption(text: str, other: str) -> _Lines:
    """Without icons and watermarks, including one that is only legible in the other reading."""
    found = filter(None, map(_WATERMARK.search, other.split("\n")))
    marks = [_letters(mark[0]) for mark in found][:_MOST_WATERMARKS]
    if len(latin := _STROKES.sub("", text)) > 0.8 * len(text):
        text = latin
    lines = (_WATERMARK.sub("", line).split() for line in text.split("\n"))
    return [
        words
        for words in (list(filter(None, map(_letters, line))) for line in lines)
        if not all(map(_is_stray, words))
        and all(fuzz.ratio("".join(words), mark) < _SAME_WATERMARK for mark in marks)
    ]


def _is_stray(word: str) -> bool:
    return len(word) <= 2 and word.isascii() and not _SHORT_WORD.fullmatch(word)


def _edits(a: _Lines, b: _Lines) -> Iterator[tuple[str, str]]:
    """The words that differ in a way that a writer may have meant."""
    strays = {word for line in a + b for word in (line[0], line[-1]) if _is_stray(word)}
    for x, y in _differences(a, b):
        if not (_misread(x, y) if x and y else x + y in strays):
            yield x, y


def _differences(a: _Lines, b: _Lines) -> Iterator[tuple[str, str]]:
    """Letters are aligned, as words may be run together, and differences widened to words."""
    ours, theirs = _joined(a), _joined(b)
    our_ends, their_ends = (set(accumulate(map(len, chain(*x)), initial=0)) for x in (a, b))
    cuts = [(0, 0)]
    for run in Levenshtein.editops(ours, theirs, score_hint=32).as_matching_blocks():
        for step in range(run.size + 1):
            ends = (run.a + step in our_ends, run.b + step in their_ends)
            # Next to a difference, the end of "can" in one reading must not split "can't".
            if any(ends) if 0 < step < run.size else all(ends):
                cuts.append((run.a + step, run.b + step))
    for (i, j), (k, m) in pairwise(cuts):
        if ours[i:k] != theirs[j:m]:
            yield ours[i:k], theirs[j:m]


def _misread(x: str, y: str) -> bool:
    """OCR slips on single letters. Two in a row, or one at either end, often make another word."""
    short, long = sorted((x, y), key=len)
    if len(short) < 2 or not (x + y).isascii() or _negated(x, y):
        return False
    if long[1:] == short:  # "she", "amoral"; but a box's edge or a bullet is read as these
        return long[0] in "i9"
    slips = Levenshtein.editops(long, short, score_hint=32)
    in_a_row = any(second.src_pos - first.src_pos < 2 for first, second in pairwise(slips))
    if in_a_row or len(slips) > max(1, len(short) // _LETTERS_FOR_EACH_SLIP):
        return False
    for slip in slips:
        at, letter = slip.src_pos, long[slip.src_pos : slip.src_pos + 1]
        if slip.tag == "replace":
            alike = any(letter in group and short[slip.dest_pos] in group for group in _LOOK_ALIKE)
            likely = len(short) > 3 and alike
        else:
            # In a short word, any other letter more or less makes a word: "grays", "trains".
            likely = at > 3 and letter == long[at - 1]
        if not (likely or (at and len(short) >= _LONG_WORD)):
            return False
    return True


def _negated(x: str, y: str) -> bool:
    return _NEGATION.findall(x) != _NEGATION.findall(y)
