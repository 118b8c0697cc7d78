"""A worker's own settings, joined with all others that it takes."""

from typing import Literal

from pydantic import Field, SecretStr

from memetag.models.settings import ModelSettings, Settings
from memetag.stream.settings.kafka import KafkaSettings
from memetag.stream.settings.posts import FieldSettings, LinkSettings
from memetag.stream.settings.values import Port, Seconds


class RedisSettings(Settings):
    redis_url: SecretStr = Field(
        default=SecretStr("redis://127.0.0.1:6379"),
        description="redis://[USER:PASSWORD@]HOST:PORT[/DB], or rediss:// for TLS. "
        "By default, redis://127.0.0.1:6379.",
    )
    cache_ttl: int = Field(
        default=7 * 86400, ge=1, description="Seconds that features and scores stay in Redis."
    )


class LogSettings(Settings):
    log_format: Literal["json", "text"] = Field(default="text", description="One line an event.")
    log_level: Literal["debug", "info", "warning"] = Field(
        default="info", description="debug has a line for each post."
    )


class BankSettings(Settings):
    use_bank: bool = Field(
        default=True, description="Apply moderators' decisions, from the feedback and bank topics."
    )


class WorkerSettings(
    LogSettings,
    BankSettings,
    ModelSettings,
    LinkSettings,
    FieldSettings,
    RedisSettings,
    KafkaSettings,
):
    block_near_matches: bool = Field(
        default=False,
        description="Block, and not review, a near PDQ match that has no text to compare.",
    )
    max_block_rate: float = Field(
        default=0.05,
        ge=0,
        le=1,
        description="Over this share of the last 1,000 posts, the model's blocks become review.",
    )
    max_revisions: int = Field(
        default=10_000,
        ge=0,
        description="A decision that would revise more posts is held for `memetag revisions`.",
    )
    start: Literal["earliest", "latest"] = Field(
        default="earliest", description="Where a new consumer group starts in the posts topic."
    )
    batch_size: int | None = Field(
        default=None, ge=1, le=256, description="Images in a batch: by default 1, and 8 on a GPU."
    )
    batch_wait_ms: float = Field(
        default=5, ge=0, le=10_000, description="How long a batch may wait to fill."
    )
    batch_timeout: Seconds = Field(
        default=60, description="Seconds after which the models count as hung."
    )
    load_timeout: Seconds = Field(
        default=1800,
        description="Seconds for a bundle from the registry to load, with any first download.",
    )
    drain_timeout: Seconds = Field(
        default=25, description="Seconds to finish posts in hand, on SIGTERM or a rebalance."
    )
    stall_timeout: Seconds = Field(
        default=180,
        description="Seconds without progress until /healthz fails.",
    )
    session_timeout: float = Field(
        default=15, ge=6, le=300, description="Seconds until a dead worker's partitions move on."
    )
    metrics_host: str = Field(default="127.0.0.1", description="Where metrics and probes listen.")
    metrics_port: Port = Field(default=9464, description="Their port; 0 is any free one.")

    @property
    def revises(self) -> bool:
        return self.use_bank and self.revision_hours > 0

    @property
    def topics_in_use(self) -> list[str]:
        return self.topics if self.use_bank else [self.posts_topic, *self.outputs]
