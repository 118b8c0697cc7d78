"""How memetag makes each topic, how one that exists compares, and reading one whole."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from aiokafka import TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource

from memetag.models.errors import SetupError
from memetag.stream.kafka.clients import REQUEST_SECONDS, new_admin, new_consumer, to_record
from memetag.stream.settings import MAX_MESSAGE_BYTES, KafkaSettings, LayoutSettings, TopicSettings
from memetag.stream.wire.records import Record

KAFKA_MESSAGE_BYTES = 1_048_588  # Kafka's own default
BROKERS_CHOICE = -1

_DAY_MS = 86_400_000
_NEVER_MS = 2**63 - 1
_SIZE = "max.message.bytes"
_ESSENTIAL = ("cleanup.policy", "retention.ms")  # a cluster's own may lose what must be kept

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Topic:
    name: str
    partitions: int
    replication: int
    configs: Mapping[str, str]  # empty if this client may not read them
    leaderless: int = 0

    def __str__(self) -> str:
        parts = [f"partitions {self.partitions}", f"replication {self.replication}"]
        if self.configs:
            parts.append(f"records up to {self.max_message_bytes / 2**20:.3g} MiB")
            if "compact" in self.cleanup:
                parts.append("compacted")
            if self.retention is not None:
                days = self.retention / timedelta(days=1)
                parts.append("kept 1 day" if days == 1 else f"kept {days:g} days")
            elif "compact" not in self.cleanup:
                parts.append("kept for ever")
        return ", ".join(parts)

    @property
    def cleanup(self) -> set[str]:
        return {word.strip() for word in self.configs["cleanup.policy"].split(",")}

    @property
    def max_message_bytes(self) -> int:
        return int(self.configs[_SIZE])

    @property
    def retention(self) -> timedelta | None:
        """None if age never deletes a record."""
        return self._duration("retention.ms") if "delete" in self.cleanup else None

    @property
    def limited_in_size(self) -> bool:
        return "delete" in self.cleanup and int(self.configs.get("retention.bytes", -1)) >= 0

    @property
    def deletes(self) -> bool:
        """Whether a record that nothing has replaced can be lost, to its age or to the size."""
        return self.retention is not None or self.limited_in_size

    @property
    def longest_stay(self) -> timedelta | None:
        """Kafka deletes whole segments, so a record waits for the last one in its segment."""
        segment = self._duration("segment.ms")
        return None if self.retention is None or segment is None else self.retention + segment

    @property
    def compaction_lag(self) -> timedelta | None:
        """How long a replaced record may wait for the cleaner. None if there is no bound."""
        return self._duration("max.compaction.lag.ms") if "compact" in self.cleanup else None

    def _duration(self, config: str) -> timedelta | None:
        milliseconds = int(self.configs.get(config, _NEVER_MS))
        bounded = 0 <= milliseconds <= 1000 * 365 * _DAY_MS  # "never" is -1, or any huge number
        return timedelta(milliseconds=milliseconds) if bounded else None


def holds_images(settings: TopicSettings, name: str) -> bool:
    return name not in (settings.verdicts_topic, settings.flagged_topic, settings.bank_topic)


def size_limit(settings: TopicSettings, name: str) -> int:
    return MAX_MESSAGE_BYTES if holds_images(settings, name) else KAFKA_MESSAGE_BYTES


def plan(settings: TopicSettings, name: str, layout: LayoutSettings) -> Topic:
    """The topic as memetag would make it."""
    configs: dict[str, object] = {_SIZE: size_limit(settings, name)}
    if name == settings.bank_topic:
        configs |= {
            "cleanup.policy": "compact",
            # Without these two, a quiet topic is never cleaned, and a removed entry stays on disk.
            "segment.ms": _DAY_MS,
            "max.compaction.lag.ms": _DAY_MS,
            # A worker that is cut off for longer than this would miss a removal.
            "delete.retention.ms": _DAY_MS,
        }
    else:
        retention = max(1, round(settings.retention_days[name] * _DAY_MS))
        configs |= {
            "cleanup.policy": "delete",
            "retention.ms": retention,
            "segment.ms": min(retention, _DAY_MS),  # Kafka's week would be added to the retention
        }
    if layout.replication and layout.replication >= 3:
        configs["min.insync.replicas"] = 2  # or acks=all may mean one copy
    in_one_order = name in (settings.bank_topic, settings.window)
    return Topic(
        name=name,
        partitions=1 if in_one_order else layout.partitions or BROKERS_CHOICE,
        replication=layout.replication or BROKERS_CHOICE,
        configs={config: str(value) for config, value in configs.items()},
    )


def differences(found: Topic, planned: Topic) -> Iterator[str]:
    for what in ("partitions", "replication"):
        has, wanted = getattr(found, what), getattr(planned, what)
        if wanted not in (has, BROKERS_CHOICE):
            yield f"{what} is {has}, not {wanted}"
    if not found.configs:
        yield "its configs are unknown: grant DescribeConfigs on it"
        return
    for config, value in planned.configs.items():
        if found.configs.get(config) != value:
            yield f"{config} is {found.configs.get(config)}, not {value}"


async def partitions_of(settings: KafkaSettings, topics: Sequence[str]) -> list[TopicPartition]:
    """Every partition of the topics. A missing topic is an error, and is never created."""
    async with new_admin(settings) as admin:
        found = await _visible(admin)
    for topic in topics:
        if topic not in found:
            raise SetupError(
                f"Kafka at {settings.brokers} has no topic {topic} that this client may see: "
                "create it, or correct the topic's setting."
            )
    return [TopicPartition(topic, p["partition"]) for topic in topics for p in found[topic]]


async def has_commits(settings: KafkaSettings, group: str, topics: Sequence[str]) -> bool:
    partitions = await partitions_of(settings, topics)
    async with new_consumer(settings, group_id=group) as consumer:
        return any([await consumer.committed(p) is not None for p in partitions])


async def describe_topics(settings: KafkaSettings, topics: Sequence[str]) -> dict[str, Topic]:
    """Those that exist, as the broker has them now."""
    async with new_admin(settings) as admin:
        found = await _visible(admin)
        names = [name for name in topics if name in found]
        responses = await admin.describe_configs([ConfigResource("topic", n) for n in names])
    configs: dict[str, dict[str, str]] = {}
    for code, reason, _, name, entries in (r for each in responses for r in each.resources):
        if code and errors.for_code(code) is not errors.TopicAuthorizationFailedError:
            raise errors.for_code(code)(reason)
        configs[name] = {config: value for config, value, *_ in entries if value is not None}
    return {
        name: Topic(
            name=name,
            partitions=len(found[name]),
            replication=min(len(p["replicas"]) for p in found[name]),
            leaderless=sum(p["leader"] < 0 for p in found[name]),
            configs=configs[name],
        )
        for name in names
    }


async def read_topic(
    settings: KafkaSettings, topic: str, *, from_start: bool = True, follow: bool = False
) -> AsyncGenerator[Record, None]:
    """Read outside any group. Without `follow`, up to where the topic ends now."""
    partitions = await partitions_of(settings, [topic])
    start = "earliest" if from_start else "latest"
    async with new_consumer(settings, auto_offset_reset=start) as consumer:
        ends = await consumer.end_offsets(partitions)
        consumer.assign(partitions)
        while follow or any([await consumer.position(p) < end for p, end in ends.items()]):
            for partition, fetched in (await consumer.getmany(timeout_ms=500)).items():
                for item in fetched:
                    if follow or item.offset < ends[partition]:
                        yield to_record(item)


async def create_topics(
    settings: KafkaSettings, topics: Sequence[str], layout: LayoutSettings | None = None
) -> list[str]:
    """Create those that are missing, and leave the others as they are. Returns their names."""
    layout = layout or LayoutSettings.model_construct()
    async with new_admin(settings) as admin:
        missing = sorted(set(topics) - set(await admin.list_topics()))
        if not missing:
            return []
        bank = settings.bank_topic
        lost = bank in missing and not layout.new_bank and await _had_a_bank(settings, admin)
        if lost and bank not in await admin.list_topics():  # another worker may just have made it
            raise SetupError(
                f"The group {settings.group} has used a bank, but {bank} is deleted or hidden by "
                "ACLs. To start with no decisions, run `memetag topics create --new-bank`."
            )
        allowed = [await _as_allowed(admin, plan(settings, name, layout)) for name in missing]
        response = await admin.create_topics([_new(topic) for topic in allowed])
        for name, code, reason in response.topic_errors:
            if code and errors.for_code(code) is not errors.TopicAlreadyExistsError:
                cause = errors.for_code(code)
                fix = "create it, or correct the topic's setting"
                if cause is errors.InvalidReplicationFactorError:
                    fix = "give `memetag topics create` a lower --replication"
                raise SetupError(
                    f"Cannot create the topic {name} ({reason or cause.message}): {fix}."
                )
        # Brokers hear of a topic a moment after the controller has made it, and serve it later yet.
        for _ in range(REQUEST_SECONDS * 10):
            if set(missing) <= set(await admin.list_topics()):
                break
            await asyncio.sleep(0.1)
    async with new_consumer(settings) as consumer:
        await consumer.end_offsets(await partitions_of(settings, missing))
    return missing


async def _as_allowed(admin: AIOKafkaAdminClient, planned: Topic) -> Topic:
    """As near to the plan as a managed cluster allows. Each words its refusal differently."""

    async def allows(configs: Mapping[str, str]) -> bool:
        trial = _new(replace(planned, configs=configs))
        ((_, code, _),) = (await admin.create_topics([trial], validate_only=True)).topic_errors
        return code not in (
            errors.PolicyViolationError.errno,
            errors.InvalidConfigurationError.errno,
        )

    configs = {config: value for config, value in planned.configs.items() if config in _ESSENTIAL}
    if await allows(planned.configs):
        return planned
    if not await allows(configs):
        return replace(planned, configs=configs)  # so that the refusal names what stands in the way
    for config, value in planned.configs.items():
        if await allows(configs | {config: value}):
            configs[config] = value
            continue
        if config == _SIZE:
            allowed, refused = 0, int(value)
            while refused - allowed > 1:
                size = (allowed + refused) // 2
                if await allows(configs | {config: str(size)}):
                    allowed, configs[config] = size, str(size)
                else:
                    refused = size
        instead = f"{configs[config]}, the most it allows" if config in configs else "its default"
        log.warning("Kafka refuses %s=%s for %s: using %s", config, value, planned.name, instead)
    return replace(planned, configs=configs)


async def _had_a_bank(settings: KafkaSettings, admin: AIOKafkaAdminClient) -> bool:
    """Only a worker with a bank commits in the feedback topic, and it does so even at offset 0."""
    if settings.feedback_topic not in await admin.list_topics():
        return False
    return await has_commits(settings, settings.feedback_group, [settings.feedback_topic])


def _new(topic: Topic) -> NewTopic:
    # aiokafka takes the broker's choice only beside an empty assignment, and a number only without.
    assignment: object = {} if BROKERS_CHOICE in (topic.partitions, topic.replication) else None
    return NewTopic(topic.name, topic.partitions, topic.replication, assignment, topic.configs)


async def _visible(admin: AIOKafkaAdminClient) -> dict[str, list[dict[str, Any]]]:
    # Asked for a topic by name, the admin client would still have the broker create it.
    return {topic["topic"]: topic["partitions"] for topic in await admin.describe_topics()}
