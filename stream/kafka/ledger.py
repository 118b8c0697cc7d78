"""The records in hand: which offsets may be committed, and which partitions may fetch more."""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import Set
from dataclasses import dataclass, field
from datetime import datetime

MAX_OPEN_RETRIES = 4096  # beside the posts; each waits until it is due and its host has room
PATIENCE_SECONDS = 0.5
_MOST_RECORDS, _FEWEST_RECORDS = 256, 32
_DELIVERIES = 2  # one that is being admitted, and the next

Partition = tuple[str, int]


@dataclass(slots=True, eq=False, kw_only=True)
class Ticket:
    """Stands for a record from when it is fetched until the broker has all of its output."""

    ledger: "Ledger"
    partition: Partition
    offset: int
    size: int
    posted_at: datetime | None
    finished: bool = False
    counted: bool = True  # against the limits on open records and bytes


class Ledger:
    """In each partition, what may be committed is the end of the finished prefix.

    It lasts for one assignment of partitions, so that late work cannot move the next one's offsets.
    Offsets need not be consecutive: compaction and transactions leave gaps.
    """

    def __init__(self) -> None:
        self.assigned = asyncio.Event()
        self.closed = False
        self.open_bytes = 0
        self.open_records: Counter[Partition] = Counter()
        self.admitting: Counter[Partition] = Counter()  # deliveries with records yet to be started
        self.uncommitted: dict[Partition, int] = {}
        self._tickets: defaultdict[Partition, deque[Ticket]] = defaultdict(deque)
        self._next: dict[Partition, int] = {}

    @property
    def active(self) -> bool:
        return self.assigned.is_set() and not self.closed

    def open(
        self, partition: Partition, offset: int, size: int = 0, posted_at: datetime | None = None
    ) -> Ticket:
        """Call in the order fetched."""
        ticket = Ticket(
            ledger=self, partition=partition, offset=offset, size=size, posted_at=posted_at
        )
        self._tickets[partition].append(ticket)
        self.open_bytes += size
        self.open_records[partition] += 1
        self._next[partition] = offset + 1
        return ticket

    def reach(self, partition: Partition, position: int) -> None:
        """Every record before `position` has a ticket. Any offsets after the last one hold none."""
        if self._next.get(partition) != position:
            self.finish(self.open(partition, position - 1))

    def set_aside(self, ticket: Ticket) -> None:
        """Its record is out of memory, so others may be fetched. It still holds up the commit."""
        if ticket.counted:
            ticket.counted = False
            self.open_bytes -= ticket.size
            self.open_records[ticket.partition] -= 1

    def finish(self, ticket: Ticket) -> None:
        ticket.finished = True
        self.set_aside(ticket)
        tickets = self._tickets[ticket.partition]
        while tickets and tickets[0].finished:
            self.uncommitted[ticket.partition] = tickets.popleft().offset + 1

    def committed(self, offsets: dict[Partition, int]) -> None:
        for partition, offset in offsets.items():
            if self.uncommitted.get(partition) == offset:
                del self.uncommitted[partition]

    def close(self) -> None:
        """No more of its records are to be started. Those in hand may still be finished."""
        self.closed = True

    def unfinished(self) -> list[Ticket]:
        return [t for tickets in self._tickets.values() for t in tickets if not t.finished]


@dataclass(frozen=True, kw_only=True)
class FetchPlan:
    records: int  # the most to take from each partition
    waiting: Set[Partition]  # these have no room yet; what the client has fetched for them is kept
    paused: Set[Partition]  # these have had none for a while; it is dropped, to bound memory


@dataclass(kw_only=True)
class Shares:
    """One partition may fill the worker's limits. The others may then go over them by a share."""

    records: int
    total_bytes: int
    retries_topic: str
    _full_since: dict[Partition, float] = field(default_factory=dict)

    def plan(self, ledger: Ledger, assigned: Set[Partition], now: float) -> FetchPlan:
        share = max(_FEWEST_RECORDS, min(_MOST_RECORDS, self.records // max(1, len(assigned))))
        retries = sum(n for p, n in ledger.open_records.items() if p[0] == self.retries_topic)
        too_many_retries = retries >= MAX_OPEN_RETRIES
        too_many_posts = ledger.open_records.total() - retries >= self.records

        def is_full(partition: Partition) -> bool:
            in_hand = ledger.open_records[partition]
            too_many = too_many_retries if partition[0] == self.retries_topic else too_many_posts
            return (
                ledger.admitting[partition] >= _DELIVERIES
                or (too_many and in_hand >= share)
                or ledger.open_bytes >= self.total_bytes * (1 if in_hand else 2)
            )

        self._full_since = {p: self._full_since.get(p, now) for p in assigned if is_full(p)}
        paused = {p for p, since in self._full_since.items() if now - since > PATIENCE_SECONDS}
        return FetchPlan(records=share, waiting=self._full_since.keys() - paused, paused=paused)
