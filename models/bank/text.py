"""Whether two readings are of the same caption.

One word can turn a caption round, so no share of equal letters is enough. The readings are aligned,
and each difference is looked up: real words on both sides are a writer's change, and others a slip.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, chain, pairwise
from typing import Literal, NamedTuple

from rapidfuzz import fuzz
from rapidfuzz.distance import Indel, Levenshtein

from memetag.models.bank.lexicon import Lexicon, folded, frequency, is_legible, lexicon_for

Agreement = Literal["same", "similar", "partial", "illegible", "different"]
Words = tuple[str, ...]  # as `folded` gives them
# OCR's, a writer's, OCR's if the rest is garbled too, or either's.
_Cause = Literal["slip", "change", "maybe", "doubt"]

_WATERMARK = re.compile(
    r"(?i)(?<!\S)(\S{1,40}\.(com|net|org|co|ly)\b\S*|(@|[ur]/)\S+"
    r"|made (with mematic|on imgur)|like\W+(comment|reply)(\W+share)?"
    r"|\d\d?:\d\d( ?[ap]m\b)?|[\d.,]{1,12}k? ?(likes|retweets|points|comments|views)\b)"
)
_NEGATIONS = {"no", "not", "never", "dont"}
_ONE_LETTER_APART = {("can", "cant"), ("he", "she"), ("ever", "never")}
_FEW_LETTERS = 9
_PAIRED = 70  # percent of a line that the other reading has
_BLURRED = 45  # percent of the letters that a very bad reading still has
_MOST_SOUGHT = 64  # such lines, and letters of each, since that search is slow
_COMMON = 4.3  # Zipf. OCR makes a rare word of a common one, as "hose" of "house".
_FAR_RARER = 3.0  # Zipf. "hove" is seldom anything but "have".
_FUNCTION_WORD = 5.5  # Zipf. A sentence has one, and a name or a watermark has none.
_MOST_LOST = 0.35  # of the blocked caption's letters
_MOST_SWAPPED = 0.2  # of them, in lines that gave way to others
_MOST_ADDED = 60  # bytes. More is a text of its own, even in a language with no lexicon.
_MOST_SLIPS = 0.05  # of its words. With more, a changed word may be one more slip.


class _Difference(NamedTuple):
    ours: Words
    theirs: Words
    distance: int
    ends_a_line: bool


@lru_cache(maxsize=256)  # a post is compared with several entries
def caption(text: str) -> tuple[Words, ...]:
    """The lines, without watermarks. After a word or two, an address is the message, and stays."""
    plain = folded(_WATERMARK.sub("", text))
    lines = (folded(text) if 0 < len(plain.strip()) < _FEW_LETTERS else plain).split("\n")
    return tuple(words for line in lines if (words := tuple(line.split())))


def joined(lines: Sequence[Words]) -> str:
    """OCR drops and adds spaces freely, so there are none."""
    return "".join(chain(*lines))


def agreement(blocked: str, posted: str) -> Agreement:
    """`similar` is a badly read copy, or a copy with a sentence more or less.

    `partial` is too little of the words to tell, and `illegible` other letters that are no words.
    """
    a, b = caption(blocked), caption(posted)
    if not (a and b):
        return "same" if blocked == posted != "" else "partial"
    if joined(a) == joined(b):
        return "same"
    (a_kept, missing), (b_kept, added) = _paired(a, b), _paired(b, a)
    differences = list(_differences(a_kept, b_kept))
    changed = sum(min(len("".join(each.ours)), each.distance) for each in differences)
    lost = (len(joined(missing)) + changed) / len(joined(a))
    ours, theirs = lexicon_for([*chain(*a)]), lexicon_for([*chain(*b)])
    written = [line for line in added if is_legible(line, theirs)]
    if lost > _MOST_LOST:
        if written or any(is_legible(each.theirs, theirs) for each in differences):
            return "different"
        new = joined(added)
        blurred = len(new) < _FEW_LETTERS or fuzz.ratio(new, joined(missing)) >= _BLURRED
        return "partial" if blurred else "illegible"
    if not (lexicon := ours or theirs):
        return "similar"
    causes = Counter(_cause(each, lexicon) for each in _unless_moved(differences))
    garbled = causes["slip"] > 1 + _MOST_SLIPS * sum(map(len, a))
    removed = [line for line in missing if is_legible(line, lexicon)]
    says_less, says_more = _has_sentence(removed, lexicon), _has_sentence(written, lexicon)
    replaced = removed and written and (says_more or len(missing) == len(added) == 1)
    if causes["change"] or replaced:
        return "similar" if garbled else "different"
    doubtful = causes["doubt"] or (causes["maybe"] and not garbled) or (removed and written)
    swapped = bool(added) and len(joined(missing)) > _MOST_SWAPPED * len(joined(a))
    extended = len(joined(b).encode()) - len(joined(a).encode()) > _MOST_ADDED
    return "similar" if doubtful or says_less or says_more or swapped or extended else "same"


def _cause(difference: _Difference, lexicon: Lexicon) -> _Cause:
    x, y, distance, ends_a_line = difference
    shorter, longer = sorted(("".join(x), "".join(y)), key=len)
    rarer, commoner = sorted(frequency(words, lexicon) for words in (x, y))
    if not (shorter + longer).isalnum():  # an emoji
        return "doubt"
    if (shorter, longer) in _ONE_LETTER_APART or (not shorter and _NEGATIONS & {*x, *y}):
        return "change"
    if not rarer:  # one side is not made of words
        if distance <= min(3, max(1, len(longer if len(shorter) > 4 else shorter) / 2)):
            return "slip"
        if not any(is_legible([word], lexicon) for word in x + y):
            return "maybe" if len(shorter) > 3 else "slip"
        unlike = commoner and len(shorter) > 2 and distance > 0.75 * len(longer)
        return "change" if unlike else "doubt"
    if not shorter:  # a crop takes words from the ends of lines
        return "slip" if distance == 1 else "doubt" if ends_a_line else "change"
    if (shorter + longer).isdigit():
        return "maybe"
    if distance > 1 or (len(shorter) == len(longer) and rarer >= _COMMON):
        return "change"
    cropped = ends_a_line and shorter in longer
    return "slip" if cropped or commoner - rarer > _FAR_RARER else "maybe"


def _has_sentence(lines: Sequence[Words], lexicon: Lexicon) -> bool:
    return any(lexicon.get(word, 0) >= _FUNCTION_WORD for word in chain(*lines))


def _unless_moved(differences: Sequence[_Difference]) -> list[_Difference]:
    """OCR may read a word that stands beside two lines with either of them."""
    lone = [d for d in differences if d.ends_a_line and not (d.ours and d.theirs)]
    moved = {d.ours for d in lone if _NEGATIONS.isdisjoint(d.ours)} & {d.theirs for d in lone}
    return [d for d in differences if d.ours + d.theirs not in moved]


def _paired(lines: Sequence[Words], others: Sequence[Words]) -> tuple[list[Words], list[Words]]:
    """The lines that the other reading has too, and the rest."""
    words, other = [*chain(*lines)], joined(others)
    runs = Indel.editops(words, [*chain(*others)]).as_matching_blocks()
    shared = {at for run in runs for at in range(run.a, run.a + run.size) if len(words[at]) > 1}
    paired: list[Words] = []
    alone: list[Words] = []
    for line, end in zip(lines, accumulate(map(len, lines)), strict=True):
        text = "".join(line)
        found = not shared.isdisjoint(range(end - len(line), end)) or (
            len(text) > 3
            and len(alone) < _MOST_SOUGHT
            and fuzz.partial_ratio(text[:_MOST_SOUGHT], other, score_cutoff=_PAIRED)
        )
        (paired if found else alone).append(line)
    return paired, alone


def _differences(a: Sequence[Words], b: Sequence[Words]) -> Iterator[_Difference]:
    """Letters are aligned, as words may be run together, and each difference widened to words."""
    ours, theirs = joined(a), joined(b)
    our_ends, their_ends = (set(accumulate(map(len, chain(*x)), initial=0)) for x in (a, b))
    our_lines, their_lines = (set(accumulate(map(len, map("".join, x)), initial=0)) for x in (a, b))
    cuts = [(0, 0)]
    for run in Levenshtein.editops(ours, theirs, score_hint=32).as_matching_blocks():
        for step in range(run.size + 1):
            ends = (run.a + step in our_ends, run.b + step in their_ends)
            # Next to a difference, the end of "can" in one reading must not split "can't".
            if any(ends) if 2 < step < run.size - 2 else all(ends):
                cuts.append((run.a + step, run.b + step))
    for (i, j), (k, m) in pairwise(cuts):
        if distance := Levenshtein.distance(ours[i:k], theirs[j:m]):
            x, y = _words(ours, our_ends, i, k), _words(theirs, their_ends, j, m)
            while x and y and x[-1] == y[-1]:  # in "can't trust", either t may have been matched
                x, y = x[:-1], y[:-1]
            yield _Difference(x, y, distance, bool({i, k} & our_lines and {j, m} & their_lines))


def _words(text: str, ends: set[int], start: int, stop: int) -> Words:
    cuts = [at for at in range(start, stop + 1) if at in ends or at in (start, stop)]
    return tuple(text[i:j] for i, j in pairwise(cuts))
