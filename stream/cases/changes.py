"""A worker's copy of the bank that also knows how far it has read, and what changed lately."""

from collections import OrderedDict
from datetime import datetime

from memetag.models.bank.entry import Removal
from memetag.models.bank.history import HISTORY
from memetag.stream.bank.replica import Replica, key_of
from memetag.stream.kafka.outbox import Outbox
from memetag.stream.settings import WorkerSettings
from memetag.stream.wire.records import Record

_REMEMBERED = 10_000  # with more changes, judging every post again is as quick as searching


class LoggedReplica(Replica):
    """A position is an offset in the bank topic: every decision before it has been applied."""

    def __init__(self, settings: WorkerSettings, outbox: Outbox) -> None:
        super().__init__(settings, outbox)
        self.topic_id = ""  # positions in two banks do not compare
        self.position = 0
        self.changes: OrderedDict[str, int] = OrderedDict()  # the position after each key's last
        self.changes_from = 0  # those up to this position are no longer listed
        self._offsets: dict[int, int] = {}

    def read(self, record: Record) -> None:
        super().read(record)
        self._offsets[record.source.partition] = record.source.offset + 1
        self.position = sum(self._offsets.values())
        if not (key := key_of(record)).startswith(HISTORY):
            self.changes[key] = self.position
            self.changes.move_to_end(key)
            if len(self.changes) > _REMEMBERED:
                _, self.changes_from = self.changes.popitem(last=False)

    def forgot(self, key: str, since: datetime) -> bool:
        return self.is_forgotten(Removal(removed=key, decided_at=since))
