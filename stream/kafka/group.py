"""A member of a consumer group that never takes a deleted topic's offsets for its successor's.

A fetch or a commit names a topic only by its name. So a member that slept while the topic was
deleted and made again would go on from its old offsets, and commit them. Here each commit carries
the topic's id, and an offset that was committed under another id is not used.
"""

import asyncio
import logging
import time
from collections.abc import Mapping
from typing import Any

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition, errors
from aiokafka.consumer.subscription_state import Assignment

from memetag.stream.kafka.topic_ids import remade, topic_ids

_CHECK_SECONDS = 1

log = logging.getLogger(__name__)
Fetched = dict[TopicPartition, list[ConsumerRecord]]


class GroupConsumer(AIOKafkaConsumer):  # type: ignore[misc]
    """Read it with `getmany`. A partition with no usable commit is read from its beginning."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._placed: Assignment | None = None  # the assignment whose positions we have set
        self._ids: dict[str, str] = {}  # of its topics
        self._outdated = False  # one of them has been made again since
        self._checked_at = 0.0

    async def getmany(self, *partitions: TopicPartition, **options: Any) -> Fetched:
        try:
            fetched: Fetched = await super().getmany(*partitions, **options)
        except (errors.OffsetOutOfRangeError, errors.NoOffsetForPartitionError):
            if await self._verify():
                raise
            return {}
        return fetched if await self._verify() else {}

    async def commit(self, offsets: Mapping[TopicPartition, int]) -> None:
        if not self._placed or not self._placed.active:
            raise errors.CommitFailedError("The group has rebalanced")
        await super().commit({p: (at, self._ids.get(p.topic, "")) for p, at in offsets.items()})

    def consumed(self) -> dict[TopicPartition, int]:
        """`getmany` has returned every record before these offsets. Empty in a rebalance."""
        if not self._placed or not self._trusted:
            return {}
        return {p: at.offset for p, at in self._placed.all_consumed_offsets().items()}

    @property
    def _trusted(self) -> bool:
        rebalancing = self._subscription.reassignment_in_progress
        return bool(self._placed and self._placed.active and not (rebalancing or self._outdated))

    async def _verify(self) -> bool:
        """Whether what was just fetched is to be used. If not, it will be fetched again."""
        subscription = self._subscription.subscription
        assignment = subscription and subscription.assignment
        if assignment and assignment is not self._placed:
            await self._place(assignment)
            return False
        if self._trusted and time.monotonic() > self._checked_at + _CHECK_SECONDS:
            await self._check_ids()
        return self._trusted

    async def _place(self, assignment: Assignment) -> None:
        names = {partition.topic for partition in assignment.tps}
        while (ids := await topic_ids(self, names)) is None or ids.keys() != names:
            await asyncio.sleep(0.2)
            if not assignment.active:  # as follows when a topic is gone
                return
        commits = await self._coordinator.fetch_committed_offsets(list(assignment.tps))
        if not assignment.active:
            return
        usable = {p: c for p, c in commits.items() if not remade(c.metadata or "", ids[p.topic])}
        for partition, commit in usable.items():
            self.seek(partition, commit.offset)
        if new := assignment.tps - usable.keys():
            await self.seek_to_beginning(*new)
        self._placed, self._ids, self._outdated = assignment, ids, False

    async def _check_ids(self) -> None:
        for name, now in (await topic_ids(self, self._ids) or {}).items():
            if remade(self._ids[name], now):
                log.error(
                    "%s was deleted and made again. What was unread in the old topic is lost; "
                    "the new one is read from its beginning",
                    name,
                )
                self._outdated = True
                self._coordinator.request_rejoin()
        self._checked_at = time.monotonic()
