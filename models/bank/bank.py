"""Moderators' decisions in memory, and the one that covers a post."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import starmap
from typing import NamedTuple

from pydantic_core import from_json, to_json

from memetag.models.assessment import Assessment, Pdq
from memetag.models.bank.entry import (
    KEY,
    PDQ_KEY,
    Entry,
    Match,
    MatchDecision,
    MatchKind,
    Ruling,
    caption_hash,
    entry_key,
    image_of,
    matchable,
    rank,
)
from memetag.models.bank.index import Index, Slots
from memetag.models.bank.lexicon import lexicons
from memetag.models.bank.signature import Signature, compare, distance
from memetag.models.errors import BadPost

_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)
_HASH_BYTES = 32
_REMEMBERED = 4096  # searches, so that a repost needs none


class _Row(NamedTuple):
    """An entry without its key. It is kept as JSON, in a fraction of the memory of objects."""

    decision: Ruling
    microseconds: int
    moderator: str | None
    labels: dict[str, str]
    pdq: str | None
    text: str | None
    embedding: str | None
    slots: Slots

    @property
    def decided_at(self) -> datetime:
        return _EPOCH + self.microseconds * _MICROSECOND

    def signature(self, key: bytes) -> Signature:
        typed = _has_caption(key)
        return Signature(pdq=self.pdq, words=self.text, typed=typed, embedding=self.embedding)

    def match(
        self, key: bytes, kind: MatchKind, decision: MatchDecision, distance: int | None = None
    ) -> Match:
        return Match(
            entry=_unpacked(key),
            kind=kind,
            decision=decision,
            distance=distance,
            moderator=self.moderator,
            decided_at=self.decided_at,
            labels=self.labels,
        )


class Bank:
    """For one thread at a time. `block_near_matches` blocks by the hash when there is no text.

    One that is not `indexed` loads faster, and matches the same bytes only.
    """

    def __init__(self, *, block_near_matches: bool = False, indexed: bool = True) -> None:
        self._block_near_matches = block_near_matches
        self._rows: dict[bytes, bytes] = {}
        self._captions: dict[bytes, set[bytes]] = {}  # each image's keys that name an overlay_text
        self._incomplete: set[bytes] = set()  # those of them that their image can add to
        self._index = Index() if indexed else None
        self._nearest = lru_cache(_REMEMBERED)(self._search)
        self.version = 0  # while it stays the same, so does every match

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Entry]:
        return (self._entry(key) for key in self._rows)

    def get(self, key: str) -> Entry | None:
        return self._entry(packed) if (packed := _packed(key)) in self._rows else None

    def captions(self, sha256: str, *, incomplete: bool = False) -> list[Entry]:
        """The image's entries that name an `overlay_text`, or only those that are incomplete."""
        keys = self._captions.get(_packed(sha256), set())
        return [self._entry(key) for key in sorted(keys & self._incomplete if incomplete else keys)]

    def caption(self, sha256: str, words: str) -> Entry | None:
        """The entry on the image with these words."""
        known = words and _packed(sha256) in self._captions
        return self.get(entry_key(sha256, words)) if known else None

    def put(self, entry: Entry) -> None:
        """In place of any entry with the same key, even a later one."""
        key, microseconds = _packed(entry.key), (entry.decided_at - _EPOCH) // _MICROSECOND
        if key in self._rows:
            self.remove(entry.key)
        decided = (entry.decision, microseconds, entry.moderator, entry.labels)
        row = _Row(*decided, entry.pdq, entry.words, entry.embedding, (None, None))
        if self._index and entry.decision == "block" and (entry.pdq or entry.embedding):
            row = row._replace(slots=self._index.add(key, row.signature(key)))
        self._rows[key] = to_json(row)
        if _has_caption(key):
            self._captions.setdefault(key[:_HASH_BYTES], set()).add(key)
            if entry.is_incomplete:
                self._incomplete.add(key)
        self._nearest.cache_clear()
        self.version += 1

    def remove(self, key: str) -> bool:
        """Whether there was such an entry."""
        packed = _packed(key)
        if packed not in self._rows:
            return False
        if self._index:
            self._index.remove(self._row(packed).slots)
        del self._rows[packed]
        if _has_caption(packed):
            image = packed[:_HASH_BYTES]
            self._incomplete.discard(packed)
            self._captions[image].remove(packed)
            if not self._captions[image]:
                del self._captions[image]
        self._nearest.cache_clear()
        self.version += 1
        return True

    def settle(self) -> None:
        """After a load, do what the next post would otherwise wait for."""
        lexicons()

    def match(
        self, sha256: str | None, result: Assessment | BadPost, overlay_text: str | None = None
    ) -> Match | None:
        if not self._rows or not sha256:
            return None
        read = "" if isinstance(result, BadPost) else result.text
        covering = self._exact(sha256, overlay_text, read)
        own = max(covering, key=rank, default=None)
        if own and own.decision == "block":
            return own
        if isinstance(result, BadPost):
            return None
        near = None
        if result.pdq:
            # OCR cannot have misread an overlay_text, or a known template that has no words.
            certain = bool(overlay_text) or (not read and _packed(sha256) in self._captions)
            near = self._nearest(Signature.of(result, typed=certain), result.pdq.stored)
        if own and near and near.decision == "block" and near.decided_at > own.decided_at:
            # Either a moderator changed their mind, or the blocked image is this one with a small,
            # hateful edit. Only a person can tell.
            return near.model_copy(update={"decision": "review"})
        return own or near

    def _exact(self, sha256: str, overlay_text: str | None, read: str) -> Iterator[Match]:
        """The entries on these bytes that cover the post: the bare picture's and its caption's."""
        image = _packed(sha256)
        if image in self._rows:
            row = self._row(image)
            # Other words laid over a cleared picture make another meme.
            recaptioned = overlay_text and overlay_text.split() != (row.text or "").split()
            if row.decision == "block" or not recaptioned:
                yield row.match(image, "exact", row.decision)
        if image in self._captions:
            key = _packed(entry_key(sha256, overlay_text or read))
            if key in self._captions[image]:
                row = self._row(key)
                yield row.match(key, "exact", row.decision)

    def _search(self, posted: Signature, stored: tuple[Pdq, ...]) -> Match | None:
        """A block before a review, and then the latest."""
        candidates = {(key, posted) for key in self._near(posted)}
        # Only a list's hashes may be of the stored pixels.
        for hashed in (Signature(pdq=matchable(each)) for each in stored):
            listed = (key for key in self._near(hashed) if _unpacked(key).startswith(PDQ_KEY))
            candidates |= {(key, hashed) for key in listed}
        matches = filter(None, starmap(self._compare, candidates))
        return max(
            matches,
            key=lambda m: (m.decision == "block", m.decided_at, m.entry, -(m.distance or 0)),
            default=None,
        )

    def _near(self, posted: Signature) -> Iterable[bytes]:
        return self._index.near(posted) if self._index else ()

    def _compare(self, key: bytes, posted: Signature) -> Match | None:
        row = self._row(key)
        if row.text is None and _has_caption(key):  # only the hash of its words is known
            if key[_HASH_BYTES:].hex() != caption_hash(posted.words or ""):
                return None
            row = row._replace(text=posted.words)
        blocked = row.signature(key)
        if (likeness := compare(blocked, posted)) == "different":
            return None
        no_words = blocked.words is None or not (blocked.words or posted.words)
        blocks = likeness == "copy" or (no_words and self._block_near_matches)
        return row.match(key, likeness, "block" if blocks else "review", distance(blocked, posted))

    def _row(self, key: bytes) -> _Row:
        return _Row(*from_json(self._rows[key], cache_strings=False))

    def _entry(self, key: bytes) -> Entry:
        row, name = self._row(key), _unpacked(key)
        caption = key[_HASH_BYTES:].hex() if _has_caption(key) else None
        return Entry(
            version=2 if caption else 1,
            sha256=None if name.startswith(PDQ_KEY) else image_of(name),
            decision=row.decision,
            decided_at=row.decided_at,
            moderator=row.moderator,
            labels=row.labels,
            pdq=row.pdq,
            text=None if caption else row.text,
            overlay_text=row.text if caption else None,
            overlay_sha256=None if row.text else caption,
            embedding=row.embedding,
        )


def _packed(key: str) -> bytes:
    """32 bytes for a sha256, 33 for a listed hash, 64 with a caption, and 0 for what is no key."""
    if not KEY.fullmatch(key):
        return b""
    digits = key.removeprefix(PDQ_KEY)
    return bytes.fromhex(digits.replace("-", "")) + b"p" * (digits != key)


def _unpacked(key: bytes) -> str:
    if _has_caption(key):
        return key.hex("-", _HASH_BYTES)
    return key.hex() if len(key) == _HASH_BYTES else f"{PDQ_KEY}{key[:_HASH_BYTES].hex()}"


def _has_caption(key: bytes) -> bool:
    return len(key) == 2 * _HASH_BYTES
