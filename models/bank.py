"""Moderators' decisions in memory, and the one that covers a post."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Literal, NamedTuple

from pydantic_core import from_json, to_json

from memetag.models.assessment import Assessment
from memetag.models.bank_entry import MIN_QUALITY, PDQ_KEY, Entry, Match, Ruling
from memetag.models.bank_index import PdqIndex
from memetag.models.bank_text import agreement
from memetag.models.errors import BadPost

_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)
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


class Bank:
    """For one thread at a time. `block_near_matches` blocks by the hash when there is no text."""

    def __init__(self, *, block_near_matches: bool = False) -> None:
        self._block_near_matches = block_near_matches
        self._rows: dict[bytes, bytes] = {}
        self._index = PdqIndex()
        self._nearest = lru_cache(_REMEMBERED)(self._search)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Entry]:
        return (self._entry(key) for key in self._rows)

    def get(self, key: str) -> Entry | None:
        packed = _packed(key)
        return self._entry(packed) if packed in self._rows else None

    def put(self, entry: Entry) -> None:
        """In place of any entry on the same image, even a later one."""
        key, microseconds = _packed(entry.key), (entry.decided_at - _EPOCH) // _MICROSECOND
        if key in self._rows:
            self.remove(entry.key)
        slot = self._index.add(key, entry.pdq) if entry.pdq and entry.decision == "block" else None
        row = (entry.decision, microseconds, entry.moderator, entry.labels, slot, entry.text)
        self._rows[key] = to_json(row)
        self._nearest.cache_clear()

    def remove(self, key: str) -> bool:
        """Whether there was such an entry."""
        packed = _packed(key)
        if packed not in self._rows:
            return False
        if (slot := self._row(packed).slot) is not None:
            self._index.remove(slot)
        del self._rows[packed]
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
        key = _packed(sha256)
        own = self._row(key) if key in self._rows else None
        if own and own.decision == "block":
            return _match(key, own, "exact", "block")
        if isinstance(result, BadPost):
            return None
        near = None
        if result.pdq and result.pdq.quality >= MIN_QUALITY:
            near = self._nearest(result.pdq.hash, result.text)
        # Other words laid over a cleared picture make another meme.
        if not own or (overlay_text and overlay_text.split() != (own.text or "").split()):
            return near
        if near and near.decision == "block" and near.decided_at > own.decided_at:
            # Either a moderator changed their mind, or the blocked image is this one with a small,
            # hateful edit. Only a person can tell.
            return near.model_copy(update={"decision": "review"})
        return _match(key, own, "exact", "allow")

    def _search(self, pdq: str, text: str) -> Match | None:
        """A block before a review, and then the latest."""
        found = []
        for key, distance in self._index.near(pdq):
            row = self._row(key)
            if finding := self._compare(row.text, text):
                found.append((finding[1] == "block", row.microseconds, key, distance, finding))
        if not found:
            return None
        _, _, key, distance, (kind, decision) = max(found)
        return _match(key, self._row(key), kind, decision, distance)

    def _compare(
        self, blocked: str | None, posted: str
    ) -> tuple[Literal["copy", "near"], Literal["review", "block"]] | None:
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
        return Entry(
            sha256=None if name.startswith(PDQ_KEY) else name,
            decision=row.decision,
            decided_at=row.decided_at,
            moderator=row.moderator,
            labels=row.labels,
            pdq=None if row.slot is None else self._index.hash(row.slot),
            text=row.text,
        )


def _match(
    key: bytes,
    row: _Row,
    kind: Literal["exact", "copy", "near"],
    decision: Literal["allow", "review", "block"],
    distance: int | None = None,
) -> Match:
    return Match(
        entry=_unpacked(key),
        kind=kind,
        decision=decision,
        distance=distance,
        moderator=row.moderator,
        decided_at=row.decided_at,
        labels=row.labels,
    )


def _packed(key: str) -> bytes:
    """32 bytes for a sha256 and 33 for a listed hash. What is neither names no entry."""
    digits = key.removeprefix(PDQ_KEY)
    try:
        return bytes.fromhex(digits) + b"p" * (digits != key) if len(digits) == 64 else b""
    except ValueError:
        return b""


def _unpacked(key: bytes) -> str:
    return key.hex() if len(key) == 32 else f"{PDQ_KEY}{key[:32].hex()}"
