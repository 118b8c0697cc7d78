"""A worker's copy of the bank that also knows how far it has read, and what changed lately."""

import asyncio
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from operator import itemgetter
from typing import NoReturn

from aiokafka import TopicPartition

from memetag.models.bank.entry import Removal
from memetag.models.bank.history import HISTORY
from memetag.stream.bank.replica import Replica, key_of
from memetag.stream.kafka.hooks import KafkaConsumer
from memetag.stream.kafka.outbox import Outbox
from memetag.stream.settings import WorkerSettings
from memetag.stream.wire.records import Record

_REMEMBERED = 10_000  # with more changes, judging every post again is as quick as searching


@dataclass
class _Log:
    """What has been read of one partition."""

    offset: int = 0
    changes: OrderedDict[str, int] = field(default_factory=OrderedDict)  # the offset after each
    dropped: int = 0  # the changes up to this offset are no longer listed


class LoggedReplica(Replica):
    """A position is an offset in the bank topic: every decision before it has been applied.

    If the topic has several partitions, it is the sum of their offsets.
    """

    def __init__(self, settings: WorkerSettings, outbox: Outbox) -> None:
        super().__init__(settings, outbox)
        self.topic_id = ""  # positions in two banks do not compare
        self.position = 0
        self._logs = defaultdict[int, _Log](_Log)

    async def run(self, consumer: KafkaConsumer) -> NoReturn:
        self._consumer = consumer
        await super().run(consumer)

    def read(self, record: Record) -> None:
        super().read(record)
        self._move(record.source.partition, record.source.offset)
        log = self._move(record.source.partition, record.source.offset + 1)
        if not (key := key_of(record)).startswith(HISTORY):
            log.changes[key] = log.offset
            log.changes.move_to_end(key)
            if len(log.changes) > _REMEMBERED:
                _, log.dropped = log.changes.popitem(last=False)

    def changes(self) -> tuple[list[tuple[str, int]], int]:
        """Each key, in order, with the position from which every worker has its last change.

        The list is whole from the position that is given beside it.
        """
        changes, listed_from = [], 0
        for log in self._logs.values():
            others = self.position - log.offset  # a worker may have read those partitions first
            changes += [(key, others + offset) for key, offset in log.changes.items()]
            listed_from = max(listed_from, log.dropped and others + log.dropped)
        return sorted(changes, key=itemgetter(1)), listed_from

    async def reach(self, position: int) -> None:
        """Wait until it is read, or until all is: Kafka may have lost the topic's last records."""
        while self.position < position:
            ends = await self._consumer.end_offsets(list(self._consumer.assignment()))
            if ends and self.position >= sum(ends.values()):
                return
            await asyncio.sleep(0.05)

    def forgot(self, key: str, since: datetime) -> bool:
        return self.is_forgotten(Removal(removed=key, decided_at=since))

    async def is_behind(self, consumer: KafkaConsumer, ends: dict[TopicPartition, int]) -> bool:
        for partition in consumer.assignment():  # compaction and transactions leave gaps at its end
            self._move(partition.partition, await consumer.position(partition))
        return await super().is_behind(consumer, ends)

    def _move(self, partition: int, offset: int) -> _Log:
        log = self._logs[partition]
        self.position += offset - log.offset
        if offset < log.offset:  # Kafka has lost records, and the partition is being read again
            log = self._logs[partition] = _Log()
        log.offset = offset
        return log
