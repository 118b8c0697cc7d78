"""Whether two readings are of the same caption.

One word can turn a caption round, so no share of equal letters is enough. The readings are aligned,
each difference is looked up in a lexicon, and the one that is likeliest to be a writer's decides.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, chain, pairwise
from typing import Literal, NamedTuple

from rapidfuzz import fuzz
from rapidfuzz.distance import Indel, Levenshtein

from memetag.models.bank.lexicon import UNKNOWN, Lexicon, folded, lexicon_for

Agreement = Literal["same", "similar", "doubtful", "partial", "illegible", "different"]
Words = tuple[str, ...]  # as `folded` gives them
# What made a difference: OCR; OCR if it has slipped elsewhere too; a phrase lost, added or
# garbled; OCR or a writer; a writer.
_SLIP, _MAYBE, _PHRASE, _DOUBT, _CHANGE = range(5)

_WATERMARK = re.compile(
    r"(?i)(?<!\S)(\S{1,40}[.,](co[mn]?|net|org|ly)\b\S*|(@|[ur]/)\S+"
    r"|made (with mema|on img)\S*|like\W+(comment|reply)(\W+share)?|reply\W+\d\d?[mhdw]\b"
    r"|\d\d?:\d\d( ?[ap]m\b)?|[\d.,]{1,12}k? ?(likes|retweets|points|comments|views)\b)"
)
_NEGATION = re.compile("never|not|nt|no")
_ONE_LETTER_APART = {("can", "cant"), ("he", "she"), ("ever", "never")}
_FEW_LETTERS = 9
_PAIRED = 70  # percent of a line that the other reading has
_BLURRED = 60  # percent of the letters that a very bad reading still has
_MOST_SOUGHT = 64  # such lines, and letters of each, since that search is slow
_COMMON = 4.3  # Zipf. OCR makes a rare word of a common one, as "hose" of "house".
_FUNCTION_WORD = 5.5  # Zipf. A sentence has one, and a name or a watermark has none.
_SMALL_PRINT = 0.2  # of the text, at most, in a block that is no sentence
_UNLIKE = 0.7  # of its letters. OCR garbles fewer, so another word may stand there.
_MOST_LOST = 0.35  # of the blocked caption's letters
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
    """`similar` has a phrase lost, added or garbled. In `doubtful`, a word may have been changed.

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
    if len(joined([*chain(*missing)])) + changed > _MOST_LOST * len(joined(a)):
        new = [*chain(*chain(*added), *(each.theirs for each in differences))]
        if lexicon_for((*chain(*b),)).reads(new):
            return "different"
        blurred = len("".join(new)) < _FEW_LETTERS or fuzz.ratio(joined(a), joined(b)) >= _BLURRED
        return "partial" if blurred else "illegible"
    if (lexicon := lexicon_for((*chain(*a, *b),))) is UNKNOWN:
        return "doubtful" if differences or any(missing) else "similar"
    main = " ".join(chain(_main_blocks(blocked, lexicon), _main_blocks(posted, lexicon)))
    causes = [_cause(each, lexicon, main) for each in differences]
    slips = causes.count(_SLIP)
    causes += (_cause_of_lines(*each, lexicon, main) for each in zip(missing, added, strict=True))
    if (cause := max(causes)) <= min(slips, _MAYBE):
        return "same"
    if cause == _CHANGE and slips <= 1 + _MOST_SLIPS * sum(map(len, a)):
        return "different"
    # One phrase may have replaced the other.
    return "doubtful" if cause >= _DOUBT or causes.count(_PHRASE) > 1 else "similar"


def _cause(difference: _Difference, lexicon: Lexicon, main: str) -> int:
    x, y, distance, ends_a_line = difference
    shorter, longer = sorted(("".join(x), "".join(y)), key=len)
    rarest = lexicon.rarest(x + y)
    negated = _NEGATION.sub("", shorter) == _NEGATION.sub("", longer)
    one_letter_lost = distance == 1 and shorter in longer and longer.isalpha()
    cropped = ends_a_line and (not shorter or one_letter_lost)
    far = distance > 1 or (len(shorter) == len(longer) and rarest >= _COMMON)
    if negated or (shorter, longer) in _ONE_LETTER_APART or (rarest and far and not cropped):
        return _CHANGE
    if not (shorter + longer).isalnum():  # an emoji
        return _DOUBT
    if not any(side and side in main for side in (shorter, longer)):
        return _SLIP
    if distance <= min(3, max(1, len(longer if len(shorter) > 4 else shorter) / 2)):
        return _MAYBE if rarest and shorter and not cropped else _SLIP
    if any(lexicon.reads([word]) for word in x + y):
        return _DOUBT if shorter and distance > _UNLIKE * len(longer) else _PHRASE
    return _MAYBE if len(shorter) > 3 else _SLIP


def _cause_of_lines(ours: list[Words], theirs: list[Words], lexicon: Lexicon, main: str) -> int:
    """Of the lines in one place that only one reading has. A frame and small print come and go."""
    gone, new = ([line for line in each if lexicon.reads(line)] for each in (ours, theirs))
    if gone and new:
        return _CHANGE if all(joined(lines[:1]) in main for lines in (gone, new)) else _DOUBT
    swapped = all(len(joined(lines)) > 2 and joined(lines[:1]) in main for lines in (ours, theirs))
    if swapped or any(_NEGATION.fullmatch(word) for word in chain(*gone, *new)):
        return _DOUBT
    is_long = len(joined(theirs).encode()) - len(joined(ours).encode()) > _MOST_ADDED
    return _PHRASE if is_long or any(_is_sentence(x, lexicon) for x in gone + new) else _SLIP


def _main_blocks(text: str, lexicon: Lexicon) -> Iterator[str]:
    """The rest is small print, such as a credit or a sign, which OCR seldom reads twice alike."""
    for block in text.split("\n\n"):
        words = folded(block).split()
        if len(block) > _SMALL_PRINT * len(text) or _is_sentence(words, lexicon):
            yield "".join(words)


def _is_sentence(words: Sequence[str], lexicon: Lexicon) -> bool:
    known = [zipf for word in words if (zipf := lexicon.zipf(word))]
    return len(known) > 2 or max(known, default=0) >= _FUNCTION_WORD


def _paired(
    lines: Sequence[Words], others: Sequence[Words]
) -> tuple[list[Words], list[list[Words]]]:
    """The lines that the other reading has too, and the rest: those above them, and the others."""
    words, other = [*chain(*lines)], joined(others)
    runs = Indel.editops(words, [*chain(*others)]).as_matching_blocks()
    shared = {at for run in runs for at in range(run.a, run.a + run.size) if len(words[at]) > 1}
    paired: list[Words] = []
    above: list[Words] = []
    below: list[Words] = []
    for line, end in zip(lines, accumulate(map(len, lines)), strict=True):
        text = "".join(line)
        found = not shared.isdisjoint(range(end - len(line), end)) or (
            len(text) > 3
            and len(above) + len(below) < _MOST_SOUGHT
            and fuzz.partial_ratio(text[:_MOST_SOUGHT], other, score_cutoff=_PAIRED)
        )
        (paired if found else below if paired else above).append(line)
    return paired, [above, below]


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
            at_an_end = bool({i, k} & our_lines and {j, m} & their_lines)
            # Of a line that repeats the next words, either of the two may have been matched.
            is_a_line = any(line in (x[: len(line)], y[: len(line)]) for line in (*a, *b))
            yield _Difference(x, y, distance, at_an_end or is_a_line)


def _words(text: str, ends: set[int], start: int, stop: int) -> Words:
    cuts = [at for at in range(start, stop + 1) if at in ends or at in (start, stop)]
    return tuple(text[i:j] for i, j in pairwise(cuts))
