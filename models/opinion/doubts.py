"""Which parts of a post are worth a second opinion."""

import hashlib
import random
import threading
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from cachetools import LRUCache

from memetag.models.assessment import Assessment
from memetag.models.bank.entry import MIN_QUALITY
from memetag.models.judge import Judge, Judged
from memetag.models.policy import SECOND_OPINION, Policy

UNJUDGED = frozenset({"unreadable_text", "unsupported_language"})  # causes in `unexamined`
WINDOW = 1000  # distinct memes
FLAGGED_ALREADY = -1.0  # in place of a risk: such a meme counts, but is never in the band
_SAME_PICTURE = 16  # PDQ bits; compressing or resizing changes fewer
_PICTURES_FOR_THE_SAME_WORDS = 16


@dataclass(frozen=True, kw_only=True)
class Question:
    """About one part beside its post's caption, or about the caption alone."""

    at: int  # its place among the parts, which the caption follows
    has_picture: bool
    words: str = field(repr=False)
    caption: str = field(repr=False)
    key: str  # names its stored answer
    meme: str  # the same for copies
    wanted: bool  # or else only a stored answer is used


def key_of(sha256: str, words: str, caption: str = "") -> str:
    """It starts with the picture's hash, so that forgetting a picture forgets its answers."""
    return f"{sha256}-{hashlib.sha256(repr((words, caption)).encode()).hexdigest()[:32]}"


def is_meme(found: Assessment) -> bool:
    """With a bundle that has no gate, any picture that it scores is one."""
    return bool(found.scores) and found.is_meme is not False


def always_asked(found: Assessment, policy: Policy) -> bool:
    """Words that no score could judge, and a flag if the policy lets an opinion change it."""
    if policy.flags(found):
        return policy.clear is not None or SECOND_OPINION in policy.block
    return not UNJUDGED.isdisjoint(found.unexamined)


def doubt(policy: Policy, *found: Assessment) -> float:
    """What the band ranks by, for a meme and any caption."""
    if any(policy.flags(each) for each in found):
        return FLAGGED_ALREADY
    return max(policy.risk(each) or 0.0 for each in found)


class Band:
    """The unflagged memes of highest risk, so many that they are `share` of the latest memes."""

    def __init__(self, share: float, ordinary: Iterable[float]) -> None:
        """Each meme that comes takes the place of one of `ordinary`, until none is left."""
        self._share = share
        self._ranked = sorted((risk, "") for risk in ordinary)
        self._ordinary = random.Random(0).sample(self._ranked, len(self._ranked))
        self._latest: deque[tuple[float, str]] = deque()
        self._inside: dict[str, bool] = {}

    def holds(self, meme: str, risk: float) -> bool:
        """A meme counts once however often it is posted, and keeps its first answer."""
        if meme in self._inside:
            return self._inside[meme]
        if self._ordinary or len(self._latest) == WINDOW:
            oldest = self._ordinary.pop() if self._ordinary else self._latest.popleft()
            del self._ranked[bisect_left(self._ranked, oldest)]
            self._inside.pop(oldest[1], None)
        self._latest.append(entry := (risk, meme))  # the name is a hash, which settles ties
        insort(self._ranked, entry)
        above = len(self._ranked) - 1 - bisect_left(self._ranked, entry)
        self._inside[meme] = risk != FLAGGED_ALREADY and above < self._share * len(self._ranked)
        return self._inside[meme]


class Doubts:
    """Threads may share it."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._lock = threading.Lock()
        self._bands: LRUCache[str, Band] = LRUCache(2)  # by bundle, since their risks differ
        self._pictures: LRUCache[str, deque[tuple[int, str]]] = LRUCache(WINDOW)  # by words

    def questions(self, parts: Sequence[Judged], caption: Judged | None) -> list[Question]:
        """Call it for every post, since the band follows the traffic."""
        pieces = [*parts, caption] if caption else parts
        beside = [caption.found] if caption else []
        typed = caption.found.text if caption else ""
        flagged = [piece for piece in pieces if piece.part.decision == "review"]
        by_score = any(piece.judge.policy.flags(piece.found) for piece in flagged)
        questions = []
        for at, piece in enumerate(pieces):
            found, policy, has_picture = piece.found, piece.judge.policy, at < len(parts)
            words = found.text if has_picture else ""
            meme = key = key_of((has_picture and piece.part.sha256) or "", words, typed)
            wanted = None
            if has_picture and is_meme(found):
                with self._lock:
                    meme = self._first_copy(piece, typed) or key
                    in_band = self._band(piece.judge).holds(meme, doubt(policy, found, *beside))
                wanted = None if flagged else in_band
            # Where a score flags the post, only the pictures that it flags can matter.
            matters = not by_score or (has_picture and policy.flags(found))
            if matters and always_asked(found, policy):
                wanted = True
            if wanted is not None and not piece.part.match:
                questions.append(
                    Question(
                        at=at,
                        has_picture=has_picture,
                        words=words,
                        caption=typed,
                        key=key,
                        meme=meme,
                        wanted=wanted,
                    )
                )
        return [] if any(map(_settles, pieces)) or (caption and caption.part.match) else questions

    def _band(self, judge: Judge) -> Band:
        if judge.model not in self._bands:
            risks = (doubt(judge.policy, Assessment(scores=row)) for row in judge.ordinary)
            self._bands[judge.model] = Band(self._share, risks)
        return self._bands[judge.model]

    def _first_copy(self, piece: Judged, caption: str) -> str | None:
        """The key of the first meme with the same words and nearly the same picture.

        A flagged meme is nobody's copy, so no look-alike's answer can clear it.
        """
        found, part = piece.found, piece.part
        pdq = found.pdq if part.decision == "allow" and not found.unexamined else None
        if not (pdq and pdq.quality >= MIN_QUALITY and found.text and part.sha256):
            return None
        words, bits = key_of("", "".join(found.text.casefold().split()), caption), int(pdq.hash, 16)
        seen = self._pictures.setdefault(words, deque(maxlen=_PICTURES_FOR_THE_SAME_WORDS))
        for other, key in seen:
            if (bits ^ other).bit_count() <= _SAME_PICTURE:
                return key
        seen.append((bits, key_of(part.sha256, found.text, caption)))
        return None


def _settles(piece: Judged) -> bool:
    """No opinion could change what becomes of its post."""
    part = piece.part
    return part.decision in ("block", "error") or bool(part.match and part.decision == "review")
