"""Which offsets may be committed: in each partition, the end of the finished prefix."""

import asyncio
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from datetime import datetime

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


class Ledger:
    """Lasts for one assignment of partitions, so that late work cannot move the next one's offsets.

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

    def finish(self, ticket: Ticket) -> None:
        ticket.finished = True
        self.open_bytes -= ticket.size
        self.open_records[ticket.partition] -= 1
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
