"""Settings of the stream. Each field is a CLI flag and a MEMETAG_* variable."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, FilePath, SecretStr, field_validator, model_validator
from pydantic_settings import NoDecode

from memetag.models.settings import ModelSettings, Settings

# The largest image as base64, with line breaks and escapes, and the rest of its post.
MAX_RECORD_BYTES = 32 * 2**20
MAX_MESSAGE_BYTES = MAX_RECORD_BYTES + 2**20  # with its key and headers

_HOST = r"(\[[0-9a-f:.]+\]|[a-z0-9_][a-z0-9_.-]*)"
_PORT = r"(:(?P<port>\d{1,5}))?"

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,240}$")]
JsonPath = Annotated[str, Field(pattern=r"^[^.$][^.]*(\.[^.]+)*$")]
Port = Annotated[int, Field(ge=0, le=65535)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Days = Annotated[float, Field(gt=0, le=36_500)]


class TopicSettings(Settings):
    posts_topic: Name = Field(default="memetag.posts", description="Where posts arrive.")
    verdicts_topic: Name = Field(default="memetag.verdicts", description="Every verdict.")
    flagged_topic: Name = Field(
        default="memetag.flagged", description="The verdicts review, block and error."
    )
    dead_letters_topic: Name = Field(
        default="memetag.dead-letters", description="The records behind error verdicts."
    )
    feedback_topic: Name = Field(default="memetag.feedback", description="Moderators' decisions.")
    bank_topic: Name = Field(
        default="memetag.bank", description="The latest decision on each image. It is compacted."
    )
    retries_topic: Name | None = Field(
        default=None, description="Posts that wait for another try. By default, GROUP.retries."
    )
    group: Name = Field(default="memetag", description="The workers' consumer group.")
    posts_retention_days: Days = Field(
        default=7, description="What memetag sets when it makes the posts and retry topics."
    )
    verdicts_retention_days: Days = Field(default=7, description="The same for verdicts.")
    flagged_retention_days: Days = Field(default=30, description="The same for flagged verdicts.")
    dead_letters_retention_days: Days = Field(default=14, description="The same for dead letters.")
    feedback_retention_days: Days = Field(default=90, description="The same for feedback.")

    @property
    def retries(self) -> str:
        # Named after the group, so that two groups on one cluster never judge each other's posts.
        return self.retries_topic or f"{self.group}.retries"

    @property
    def feedback_group(self) -> str:
        return f"{self.group}.feedback"

    @property
    def outputs(self) -> list[str]:
        """The topics that a post's output goes to."""
        return [self.verdicts_topic, self.flagged_topic, self.dead_letters_topic, self.retries]

    @property
    def topics(self) -> list[str]:
        return [self.posts_topic, self.feedback_topic, self.bank_topic, *self.outputs]

    @property
    def retention_days(self) -> dict[str, float]:
        """By topic. The bank has none: it is compacted, and keeps an entry until it is removed."""
        return {
            self.posts_topic: self.posts_retention_days,
            self.retries: self.posts_retention_days,
            self.verdicts_topic: self.verdicts_retention_days,
            self.flagged_topic: self.flagged_retention_days,
            self.dead_letters_topic: self.dead_letters_retention_days,
            self.feedback_topic: self.feedback_retention_days,
        }

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        names = self.topics
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"Two topic settings are both {name}: give each its own topic.")
        return self


class KafkaSettings(TopicSettings):
    brokers: str = Field(
        default="127.0.0.1:9092", description="Kafka's HOST:PORT; several with commas."
    )
    kafka_tls: bool = Field(
        default=False, description="Use TLS. A CA file or a certificate turns it on as well."
    )
    kafka_ca_file: FilePath | None = Field(
        default=None, description="PEM authorities to trust. By default, the system's."
    )
    kafka_cert_file: FilePath | None = Field(
        default=None, description="A PEM client certificate, for mutual TLS."
    )
    kafka_key_file: FilePath | None = Field(
        default=None, description="Its PEM key, if that is a separate file."
    )
    kafka_key_password: SecretStr | None = Field(default=None, description="The key's password.")
    kafka_sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = Field(
        default="PLAIN", description="How to log in, when there is a user name."
    )
    kafka_username: str | None = Field(default=None, description="The SASL user name.")
    kafka_password: SecretStr | None = Field(
        default=None, description="The SASL password. Prefer the variable: flags show in `ps`."
    )
    kafka_cleartext_password: bool = Field(
        default=False, description="Allow SASL PLAIN without TLS, which exposes the password."
    )

    @property
    def uses_tls(self) -> bool:
        return self.kafka_tls or bool(self.kafka_ca_file or self.kafka_cert_file)

    @field_validator("brokers")
    @classmethod
    def _addresses(cls, brokers: str) -> str:
        addresses = [address.strip() for address in brokers.split(",")]
        if not all(_is_address(address.lower()) for address in addresses):
            raise ValueError("give HOST:PORT, or several with commas, and no scheme")
        return ",".join(addresses)

    @model_validator(mode="after")
    def _credentials(self) -> Self:
        if (self.kafka_username is None) != (self.kafka_password is None):
            raise ValueError("Give both --kafka-username and --kafka-password, or neither.")
        if self.kafka_key_file and not self.kafka_cert_file:
            raise ValueError("--kafka-key-file needs --kafka-cert-file.")
        exposed = self.kafka_username and self.kafka_sasl_mechanism == "PLAIN" and not self.uses_tls
        if exposed and not self.kafka_cleartext_password:
            raise ValueError(
                "SASL PLAIN without TLS sends the password in clear: add --kafka-tls, or accept "
                "that with --kafka-cleartext-password."
            )
        return self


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
    new_bank: bool = Field(
        default=False, description="Make an empty bank topic in place of one that was deleted."
    )


class FieldSettings(Settings):
    """Where a JSON post keeps each field: keys and list positions, joined with dots."""

    id_path: JsonPath = Field(default="id", description="Where JSON posts keep id, as a.b.0.c.")
    post_id_path: JsonPath = Field(default="post_id", description="The same for post_id.")
    image_base64_path: JsonPath = Field(
        default="image_base64", description="The same for image_base64."
    )
    image_url_path: JsonPath = Field(default="image_url", description="The same for image_url.")
    overlay_text_path: JsonPath = Field(
        default="overlay_text", description="The same for overlay_text."
    )
    metadata_path: JsonPath = Field(default="metadata", description="The same for metadata.")


class LinkSettings(Settings):
    url_hosts: Annotated[tuple[str, ...], NoDecode] = Field(
        default=(),
        description="Hosts that image_url may name, as cdn.example.com, *.example.com or "
        "host:port; several with commas. By default, none.",
    )
    url_timeout: Seconds = Field(default=30, description="Seconds for one download.")
    url_connections: int = Field(default=256, ge=1, description="Connections to any one host.")
    url_retry_seconds: Seconds = Field(
        default=6 * 3600, description="How long a link is retried before it is dead-lettered."
    )

    @field_validator("url_hosts", mode="before")
    @classmethod
    def _hosts(cls, given: str | list[str]) -> list[str]:
        text = given if isinstance(given, str) else ",".join(given)
        hosts = text.lower().replace(",", " ").split()
        if not all(_is_address(host.removeprefix("*.")) for host in hosts):
            raise ValueError("give hosts as cdn.example.com, *.example.com or host:port")
        return hosts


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
    def topics_in_use(self) -> list[str]:
        return self.topics if self.use_bank else [self.posts_topic, *self.outputs]


def _is_address(text: str) -> bool:
    match = re.fullmatch(_HOST + _PORT, text)
    return match is not None and int(match["port"] or 0) <= 65535
