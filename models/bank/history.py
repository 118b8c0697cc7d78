"""Who decided what, and why. Each decision has a key of its own, which compaction keeps."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import BaseModel, Field

from memetag.models.bank.entry import DecidedAt, Entry, Removal

HISTORY = "history:"
Action = Literal["allow", "block", "withdraw"]


class Event(BaseModel, frozen=True):
    """One decision on one entry. It holds nothing of the image."""

    entry: str
    decision: Action
    decided_at: DecidedAt
    moderator: str | None = None
    reason: str | None = Field(default=None, repr=False)
    labels: dict[str, str] = Field(default_factory=dict)

    @classmethod
    def of(
        cls, change: Entry | Removal, moderator: str | None = None, reason: str | None = None
    ) -> Self:
        """An entry names its own moderator."""
        entry = change if isinstance(change, Entry) else None
        return cls(
            entry=change.key,
            decision=entry.decision if entry else "withdraw",
            decided_at=change.decided_at,
            moderator=entry.moderator if entry else moderator,
            reason=reason,
            labels=entry.labels if entry else {},
        )

    @property
    def key(self) -> str:
        """It follows from the content, so a decision that is delivered twice is kept once."""
        return f"{HISTORY}{self.entry}-{hashlib.sha256(self.to_bytes()).hexdigest()[:16]}"

    def to_bytes(self) -> bytes:
        return self.model_dump_json(exclude_none=True).encode()


@dataclass(frozen=True)
class Tombstone:
    """Has Kafka delete a key."""

    key: str

    def to_bytes(self) -> None:
        return None


BankRecord = Entry | Removal | Event | Tombstone


def in_order(events: Iterable[Event]) -> list[Event]:
    """The oldest first, without those that only repeat a part of another."""
    distinct = {event.key: event for event in events}
    for event in list(distinct.values()):
        for unknown in ({"reason": None}, {"reason": None, "moderator": None}):
            if (part := event.model_copy(update=unknown)) != event:
                distinct.pop(part.key, None)
    return sorted(distinct.values(), key=lambda e: (e.decided_at, e.decision, e.entry))
