"""How memetag makes each topic, and how one that exists compares."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta

from pydantic import Field

from memetag.models.settings import Settings
from memetag.stream.settings import MAX_MESSAGE_BYTES, TopicSettings

KAFKA_MESSAGE_BYTES = 1_048_588  # Kafka's own default
BROKERS_CHOICE = -1

_DAY_MS = 86_400_000
_NEVER_MS = 2**63 - 1


class LayoutSettings(Settings):
    partitions: int | None = Field(
        default=None,
        ge=1,
        le=10_000,
        description="For each topic but the bank, and so the most workers that can share the "
        "posts. By default, the broker's.",
    )
    replication: int | None = Field(
        default=None, ge=1, le=100, description="Copies of each. By default, the broker's."
    )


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
                parts.append(f"kept {self.retention / timedelta(days=1):g} days")
            elif "compact" not in self.cleanup:
                parts.append("kept for ever")
        return ", ".join(parts)

    @property
    def cleanup(self) -> set[str]:
        return {word.strip() for word in self.configs["cleanup.policy"].split(",")}

    @property
    def max_message_bytes(self) -> int:
        return int(self.configs["max.message.bytes"])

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
    configs: dict[str, object] = {"max.message.bytes": size_limit(settings, name)}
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
    return Topic(
        name=name,
        partitions=1 if name == settings.bank_topic else layout.partitions or BROKERS_CHOICE,
        replication=layout.replication or BROKERS_CHOICE,
        configs={config: str(value) for config, value in configs.items()},
    )


def differences(found: Topic, planned: Topic) -> Iterator[str]:
    counts = {
        "partitions": (found.partitions, planned.partitions),
        "replication": (found.replication, planned.replication),
    }
    for what, (has, wanted) in counts.items():
        if wanted not in (has, BROKERS_CHOICE):
            yield f"{what} is {has}, not {wanted}"
    if not found.configs:
        yield "its configs are unknown: grant DescribeConfigs on it"
        return
    for config, value in planned.configs.items():
        if found.configs.get(config) != value:
            yield f"{config} is {found.configs.get(config)}, not {value}"
