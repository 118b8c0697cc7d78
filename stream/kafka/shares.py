"""Which partitions to fetch from next, so that one's backlog does not hold up the others."""

from collections.abc import Set
from dataclasses import dataclass

from memetag.stream.kafka.ledger import Ledger, Partition

MAX_OPEN_RETRIES = 4096  # beside the posts; each waits until it is due and its host has room
PATIENCE_SECONDS = 0.5
_MOST_RECORDS, _FEWEST_RECORDS = 256, 32
_DELIVERIES = 2  # one that is being admitted, and the next


@dataclass(frozen=True, kw_only=True)
class Turn:
    records: int  # the most to take from each partition
    waiting: Set[Partition]  # these have no room yet; what the client has fetched for them is kept
    paused: Set[Partition]  # these have had none for a while; it is dropped, to bound memory


class Shares:
    """One partition may fill the worker's limits. The others may then go over them by a share."""

    def __init__(self, *, records: int, total_bytes: int, retries_topic: str) -> None:
        self._records = records
        self._bytes = total_bytes
        self._retries_topic = retries_topic
        self._full_since: dict[Partition, float] = {}

    def turn(self, ledger: Ledger, assigned: Set[Partition], now: float) -> Turn:
        share = max(_FEWEST_RECORDS, min(_MOST_RECORDS, self._records // max(1, len(assigned))))
        retries = sum(n for p, n in ledger.open_records.items() if p[0] == self._retries_topic)
        too_many_retries = retries >= MAX_OPEN_RETRIES
        too_many_posts = ledger.open_records.total() - retries >= self._records

        def is_full(partition: Partition) -> bool:
            in_hand = ledger.open_records[partition]
            too_many = too_many_retries if partition[0] == self._retries_topic else too_many_posts
            return (
                ledger.admitting[partition] >= _DELIVERIES
                or (too_many and in_hand >= share)
                or ledger.open_bytes >= (self._bytes if in_hand else 2 * self._bytes)
            )

        self._full_since = {p: self._full_since.get(p, now) for p in assigned if is_full(p)}
        paused = {p for p, since in self._full_since.items() if now - since > PATIENCE_SECONDS}
        return Turn(records=share, waiting=self._full_since.keys() - paused, paused=paused)
