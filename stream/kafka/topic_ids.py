"""Kafka's id for a topic, which tells it from an earlier one of the same name.

Ids came with version 10 of the metadata request (Kafka 2.8), which aiokafka does not speak.
"""

import asyncio
from collections.abc import Collection
from typing import Any

from aiokafka import AIOKafkaConsumer, errors
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.metadata import MetadataRequest_v4
from aiokafka.protocol.types import (
    Boolean,
    CompactArray,
    CompactString,
    Int16,
    Int32,
    Int64,
    Schema,
    TaggedFields,
)

_ANSWER_SECONDS = 5
_TEXT = CompactString("utf-8")
_UUID = Schema(("high", Int64), ("low", Int64))
_TAGS = ("tags", TaggedFields)


async def topic_ids(consumer: AIOKafkaConsumer, names: Collection[str]) -> dict[str, str] | None:
    """CLUSTER/TOPIC for those that exist, or "" from a broker without ids. None for no answer."""
    client = consumer._client
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            # On a connection of its own: on the usual one it would wait behind a fetch.
            response = await client.send(client.get_random_node(), _Ask(names), group=__name__)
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
        ("partition", Int32),
        ("leader", Int32),
        ("leader_epoch", Int32),
        ("replicas", CompactArray(Int32)),
        ("in_sync_replicas", CompactArray(Int32)),
        ("offline_replicas", CompactArray(Int32)),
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


class _Ask(Request[MetadataRequest_v4 | _RequestV10]):  # type: ignore[misc]
    """aiokafka builds the latest of these versions that the broker speaks."""

    API_KEY = 3

    def __init__(self, names: Collection[str]) -> None:
        self._names = list(names)

    def build(self, version: Any) -> Any:
        if version is MetadataRequest_v4:
            return version(self._names, False)
        return version([((0, 0), name, {}) for name in self._names], False, False, False, {})
