"""Moderators' decisions in memory, and the one that covers a post."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import NamedTuple

from pydantic_core import from_json, to_json

from memetag.models.assessment import Assessment, Pdq
from memetag.models.bank.entry import (
    KEY,
    MIN_QUALITY,
    PDQ_KEY,
    Entry,
    Match,
    MatchDecision,
    MatchKind,
    Ruling,
    caption_hash,
    entry_key,
    image_of,
    rank,
)
from memetag.models.bank.index import PdqIndex
from memetag.models.bank.text import agreement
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
    slot: int | None
    text: str | None

    @property
    def decided_at(self) -> datetime:
        return _EPOCH + self.microseconds * _MICROSECOND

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
    """For one thread at a time. `block_near_matches` blocks by the hash when there is no text."""

    def __init__(self, *, block_near_matches: bool = False) -> None:
        self._block_near_matches = block_near_matches
        self._rows: dict[bytes, bytes] = {}
        self._captions: dict[bytes, set[bytes]] = {}  # each image's keys that name an overlay_text
        self._unhashed: set[bytes] = set()  # those of them that are blocks with no hash
        self._index = PdqIndex()
        self._nearest = lru_cache(_REMEMBERED)(self._search)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Entry]:
        return (self._entry(key) for key in self._rows)

    def get(self, key: str) -> Entry | None:
        return self._entry(packed) if (packed := _packed(key)) in self._rows else None

    def captions(self, sha256: str, *, unhashed: bool = False) -> list[Entry]:
        """The image's entries that name an `overlay_text`, or only the blocks that lack a hash."""
        keys = self._captions.get(_packed(sha256), set())
        return [self._entry(key) for key in sorted(keys & self._unhashed if unhashed else keys)]

    def caption(self, sha256: str, words: str) -> Entry | None:
        """The entry on the image with these words."""
        known = words and _packed(sha256) in self._captions
        return self.get(entry_key(sha256, words)) if known else None

    def put(self, entry: Entry) -> None:
        """In place of any entry with the same key, even a later one."""
        key, microseconds = _packed(entry.key), (entry.decided_at - _EPOCH) // _MICROSECOND
        if key in self._rows:
            self.remove(entry.key)
        slot = self._index.add(key, entry.pdq) if entry.pdq and entry.decision == "block" else None
        row = (entry.decision, microseconds, entry.moderator, entry.labels, slot, entry.words)
        self._rows[key] = to_json(row)
        if _has_caption(key):
            self._captions.setdefault(key[:_HASH_BYTES], set()).add(key)
            if entry.decision == "block" and slot is None:
                self._unhashed.add(key)
        self._nearest.cache_clear()

    def remove(self, key: str) -> bool:
        """Whether there was such an entry."""
        packed = _packed(key)
        if packed not in self._rows:
            return False
        if (slot := self._row(packed).slot) is not None:
            self._index.remove(slot)
        del self._rows[packed]
        if _has_caption(packed):
            image = packed[:_HASH_BYTES]
            self._unhashed.discard(packed)
            self._captions[image].remove(packed)
            if not self._captions[image]:
                del self._captions[image]
        self._nearest.cache_clear()
        return True

    def settle(self) -> None:
        """After a load, do the indexing that the next post would otherwise wait for."""
        self._index.settle()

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
            near = self._nearest(result.pdq, read, certain)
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

    def _search(self, pdq: Pdq, text: str, certain: bool) -> Match | None:
        """A block before a review, and then the latest. `certain` is whether `text` is exact."""
        found = []
        for key, distance in self._near(pdq).items():
            row = self._row(key)
            blocked = row.text
            if blocked is None and _has_caption(key):  # only the hash of its words is known
                if key[_HASH_BYTES:].hex() != caption_hash(text):
                    continue
                blocked = text
            finding = self._compare(blocked, text)
            another_caption = certain and _has_caption(key) and finding != ("copy", "block")
            if finding and not another_caption:
                found.append((finding[1] == "block", row.microseconds, key, distance, finding))
        if not found:
            return None
        _, _, key, distance, (kind, decision) = max(found)
        return self._row(key).match(key, kind, decision, distance)

    def _near(self, pdq: Pdq) -> dict[bytes, int]:
        """Each near entry's least distance. Only a list's hashes may be of the stored pixels."""
        distances: dict[bytes, int] = {}
        for each in (pdq, *pdq.stored):
            for key, distance in self._index.near(each.hash) if each.quality >= MIN_QUALITY else ():
                if each is pdq or _unpacked(key).startswith(PDQ_KEY):
                    distances[key] = min(distance, distances.get(key, distance))
        return distances

    def _compare(self, blocked: str | None, posted: str) -> tuple[MatchKind, MatchDecision] | None:
        if blocked is None or not (blocked or posted):
            return "near", "block" if self._block_near_matches else "review"
        if not (blocked and posted):  # the bare template, or a copy too small to read
            return "near", "review"
        words = agreement(blocked, posted)
        if words == "same":
            return "copy", "block"
        return ("near", "review") if words == "unsure" else None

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
            pdq=None if row.slot is None else self._index.hash(row.slot),
            text=None if caption else row.text,
            overlay_text=row.text if caption else None,
            overlay_sha256=None if row.text else caption,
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
