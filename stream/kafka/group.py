"""A member of a consumer group that never takes a deleted topic's offsets for its successor's.

A fetch or a commit names a topic only by its name. So a member that slept while the topic was
deleted and made again would go on from its old offsets, and commit them. Here each commit carries
the topic's id, and an offset that was committed under another id is not used.
Ids came with version 10 of the metadata request (Kafka 2.8), which aiokafka does not speak.
"""

import asyncio
import logging
import time
from collections.abc import Collection, Mapping
from typing import Any

from aiokafka import ConsumerRecord, TopicPartition, errors
from aiokafka.consumer.subscription_state import Assignment
from aiokafka.protocol import types
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.metadata import MetadataRequest_v4
from aiokafka.protocol.types import Boolean, CompactArray, Int16, Int32, Schema

from memetag.stream.kafka.hooks import KafkaConsumer

_CHECK_SECONDS, _ANSWER_SECONDS = 1, 5
_TEXT = types.CompactString("utf-8")
_UUID = Schema(("high", types.Int64), ("low", types.Int64))
_TAGS = ("tags", types.TaggedFields)

log = logging.getLogger(__name__)
Fetched = dict[TopicPartition, list[ConsumerRecord]]


class GroupConsumer(KafkaConsumer):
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
        in_doubt = self.rebalancing or self._outdated
        return bool(self._placed and self._placed.active and not in_doubt)

    async def _verify(self) -> bool:
        """Whether what was just fetched is to be used. If not, it will be fetched again."""
        if (assignment := self.current_assignment) and assignment is not self._placed:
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
        commits = await self.commits(assignment.tps)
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
                self.rejoin()
        self._checked_at = time.monotonic()


async def topic_ids(consumer: KafkaConsumer, names: Collection[str]) -> dict[str, str] | None:
    """CLUSTER/TOPIC for those that exist, or "" from a broker without ids. None for no answer."""
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            response = await consumer.ask_any_broker(_MetadataRequest(names))
    except (TimeoutError, errors.KafkaError):
        return None
    found = [topic for topic in response.to_object()["topics"] if not topic["error_code"]]
    return {topic["topic"]: _text(response.cluster_id, topic.get("id")) for topic in found}


def remade(before: str, now: str) -> bool:
    """Ids of two clusters say nothing: a mirror copies a group's commits to another cluster."""
    same_cluster = before.rpartition("/")[0] == now.rpartition("/")[0]
    return "/" in before and "/" in now and same_cluster and before != now


def _text(cluster: str, uuid: dict[str, int] | None) -> str:
    if not uuid or not any(uuid.values()):
        return ""
    return f"{cluster}/{uuid['high'] % 2**64:016x}{uuid['low'] % 2**64:016x}"


class _ResponseV10(Response):  # type: ignore[misc]
    API_KEY = 3
    API_VERSION = 10
    _BROKER = (("node", Int32), ("host", _TEXT), ("port", Int32), ("rack", _TEXT), _TAGS)
    _PARTITION = (
        ("error_code", Int16),
        *((name, Int32) for name in ("partition", "leader", "leader_epoch")),
        *((name, CompactArray(Int32)) for name in ("replicas", "in_sync", "offline")),
        _TAGS,
    )
    _TOPIC = (
        ("error_code", Int16),
        ("topic", _TEXT),
        ("id", _UUID),
        ("is_internal", Boolean),
        ("partitions", CompactArray(*_PARTITION)),
        ("authorized_operations", Int32),
        _TAGS,
    )
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("brokers", CompactArray(*_BROKER)),
        ("cluster_id", _TEXT),
        ("controller_id", Int32),
        ("topics", CompactArray(*_TOPIC)),
        ("authorized_operations", Int32),
        _TAGS,
    )


class _RequestV10(RequestStruct):  # type: ignore[misc]
    FLEXIBLE_VERSION = True
    API_KEY = 3
    API_VERSION = 10
    RESPONSE_TYPE = _ResponseV10
    SCHEMA = Schema(
        ("topics", CompactArray(("id", _UUID), ("topic", _TEXT), _TAGS)),
        ("allow_auto_topic_creation", Boolean),
        ("include_cluster_authorized_operations", Boolean),
        ("include_topic_authorized_operations", Boolean),
        _TAGS,
    )


class _MetadataRequest(Request[MetadataRequest_v4 | _RequestV10]):  # type: ignore[misc]
    """aiokafka builds the latest of these versions that the broker speaks."""

    API_KEY = 3

    def __init__(self, names: Collection[str]) -> None:
        self._names = list(names)

    def build(self, version: Any) -> Any:
        if version is MetadataRequest_v4:
            return version(self._names, False)
        return version([((0, 0), name, {}) for name in self._names], False, False, False, {})
