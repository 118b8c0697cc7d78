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
_STEP = r"(\*|(?!\s|-\d+(\.|$))[^.*\[\]]+(?<!\s))"
_PATH = re.compile(rf"(?![$/]){_STEP}(\.{_STEP})*")

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,240}$")]
# With no user name or password in it, and so safe to show.
Url = Annotated[str, Field(pattern=rf"(?i)^https?://{_HOST}(:\d{{1,5}})?(/[!-~]*)?$")]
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
    window_topic: Name | None = Field(
        default=None, description="What was found in recent posts. By default, GROUP.window."
    )
    group: Name = Field(default="memetag", description="The workers' consumer group.")
    posts_retention_days: Days = Field(
        default=7, description="What memetag sets when it makes the posts and retry topics."
    )
    verdicts_retention_days: Days = Field(default=7, description="The same for verdicts.")
    flagged_retention_days: Days = Field(default=30, description="The same for flagged verdicts.")
    dead_letters_retention_days: Days = Field(default=14, description="The same for dead letters.")
    feedback_retention_days: Days = Field(default=90, description="The same for feedback.")
    revision_hours: float = Field(
        default=24,
        ge=0,
        le=8760,
        description="How far back a moderator's decision revises verdicts. 0 turns that off.",
    )

    @property
    def retries(self) -> str:
        # Named after the group, so that two groups on one cluster never judge each other's posts.
        return self.retries_topic or f"{self.group}.retries"

    @property
    def window(self) -> str:
        return self.window_topic or f"{self.group}.window"

    @property
    def window_group(self) -> str:
        return f"{self.group}.window"

    @property
    def feedback_group(self) -> str:
        return f"{self.group}.feedback"

    @property
    def outputs(self) -> list[str]:
        """The topics that a post's output goes to."""
        return [self.verdicts_topic, self.flagged_topic, self.dead_letters_topic, self.retries]

    @property
    def topics(self) -> list[str]:
        window = [self.window] if self.revision_hours else []
        return [self.posts_topic, self.feedback_topic, self.bank_topic, *window, *self.outputs]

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
            self.window: self.revision_hours / 24,
        }

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        names = self.topics
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"Two topic settings are both {name}: give each its own topic.")
        return self


class OAuthSettings(Settings):
    oauth_token_url: Url | None = Field(
        default=None, description="An OIDC provider's token endpoint, for client credentials."
    )
    oauth_client_id: str | None = Field(default=None, description="The client's id there.")
    oauth_client_secret: SecretStr | None = Field(default=None, description="Its secret.")
    oauth_scope: str | None = Field(default=None, description="The scope to ask for.")
    oauth_audience: str | None = Field(default=None, description="The audience to ask for.")
    oauth_ca_file: FilePath | None = Field(
        default=None, description="PEM authorities to trust there. By default, the system's."
    )

    @model_validator(mode="after")
    def _oauth_client(self) -> Self:
        given = (self.oauth_token_url, self.oauth_client_id, self.oauth_client_secret)
        if any(given) and not all(given):
            raise ValueError(
                "Give all of --oauth-token-url, --oauth-client-id and --oauth-client-secret."
            )
        if in_clear(self.oauth_token_url):
            raise ValueError("--oauth-token-url would send the secret in clear: use https.")
        return self


class KafkaSettings(OAuthSettings, TopicSettings):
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
    kafka_sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"] = Field(
        default="PLAIN",
        description="How to log in. OAUTHBEARER takes --oauth-token-url or --kafka-aws-region, "
        "and the others a user name.",
    )
    kafka_aws_region: str | None = Field(
        default=None,
        pattern=r"^[a-z0-9-]+$",
        description="Log in to Amazon MSK in this region, with the process's IAM credentials.",
    )
    kafka_sasl_extensions: str | None = Field(
        default=None,
        pattern=r"^[A-Za-z]+=[^,\s]+(,[A-Za-z]+=[^,\s]+)*$",
        description="Sent with a token, as logicalCluster=lkc-1,identityPoolId=pool-2.",
    )
    kafka_username: str | None = Field(default=None, description="The SASL user name.")
    kafka_password: SecretStr | None = Field(
        default=None, description="The SASL password. Prefer the variable: flags show in `ps`."
    )
    kafka_cleartext_password: bool = Field(
        default=False,
        description="Allow PLAIN or OAUTHBEARER without TLS, which exposes the password or token.",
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
        mechanism = self.kafka_sasl_mechanism
        bearer = mechanism == "OAUTHBEARER"
        if bearer and (self.kafka_username or not (self.oauth_token_url or self.kafka_aws_region)):
            raise ValueError(
                "OAUTHBEARER takes --oauth-token-url or --kafka-aws-region, and no "
                "--kafka-username."
            )
        if not bearer and (self.kafka_aws_region or self.kafka_sasl_extensions):
            raise ValueError(
                "--kafka-aws-region and --kafka-sasl-extensions need --kafka-sasl-mechanism "
                "OAUTHBEARER."
            )
        exposed = (bearer or (self.kafka_username and mechanism == "PLAIN")) and not self.uses_tls
        if exposed and not self.kafka_cleartext_password:
            raise ValueError(
                f"SASL {mechanism} without TLS sends the login in clear: add --kafka-tls, or "
                "accept that with --kafka-cleartext-password."
            )
        return self


class LayoutSettings(Settings):
    partitions: int | None = Field(
        default=None,
        ge=1,
        le=10_000,
        description="For each topic but the bank and the window, and so the most workers that "
        "can share the posts. By default, the broker's.",
    )
    replication: int | None = Field(
        default=None, ge=1, le=100, description="Copies of each. By default, the broker's."
    )
    new_bank: bool = Field(
        default=False, description="Make an empty bank topic in place of one that was deleted."
    )


class WireSettings(OAuthSettings):
    wire_format: Literal["json", "avro", "protobuf"] = Field(
        default="json", description="Of posts. Raw images and plain JSON are read under each."
    )
    schema_registry_url: Url | None = Field(default=None, description="For Avro and Protobuf.")
    schema_registry_username: str | None = Field(default=None, description="Its user or API key.")
    schema_registry_password: SecretStr | None = Field(default=None, description="The password.")
    schema_registry_oauth: bool = Field(
        default=False, description="Log in to it with a token from --oauth-token-url."
    )
    schema_registry_cluster: str | None = Field(
        default=None, description="With a token on Confluent Cloud: the registry's id, as lsrc-1."
    )
    schema_registry_identity_pool: str | None = Field(
        default=None, description="With a token on Confluent Cloud: the pool's id, as pool-2."
    )
    schema_registry_ca_file: FilePath | None = Field(
        default=None, description="PEM authorities to trust there."
    )
    schema_registry_cert_file: FilePath | None = Field(
        default=None, description="A PEM client certificate, for mutual TLS."
    )
    schema_registry_key_file: FilePath | None = Field(
        default=None, description="Its PEM key, unencrypted, if that is a separate file."
    )

    @model_validator(mode="after")
    def _schema_registry(self) -> Self:
        user, oauth = self.schema_registry_username, self.schema_registry_oauth
        if (self.wire_format == "json") != (self.schema_registry_url is None):
            raise ValueError(
                "--schema-registry-url and --wire-format avro or protobuf go together."
            )
        if (user is None) != (self.schema_registry_password is None):
            raise ValueError(
                "--schema-registry-username and --schema-registry-password go together."
            )
        if oauth and (user or not self.oauth_token_url):
            raise ValueError("--schema-registry-oauth takes --oauth-token-url, and no user name.")
        if (user or oauth) and in_clear(self.schema_registry_url):
            raise ValueError("--schema-registry-url would send the login in clear: use https.")
        if self.schema_registry_key_file and not self.schema_registry_cert_file:
            raise ValueError("--schema-registry-key-file needs --schema-registry-cert-file.")
        return self


class FieldSettings(WireSettings):
    """Where a post keeps each field: keys, list positions or * for every item, joined with dots."""

    id_path: str = Field(default="id", description="Where JSON posts keep id, as a.b.0.c.")
    post_id_path: str = Field(default="post_id", description="The same for post_id.")
    image_base64_path: str = Field(
        default="image_base64", description="The same for image_base64; a.*.b takes each item."
    )
    image_url_path: str = Field(default="image_url", description="The same for image_url.")
    overlay_text_path: str = Field(default="overlay_text", description="The same for overlay_text.")
    caption_path: str = Field(default="caption", description="The same for caption.")
    metadata_path: str = Field(default="metadata", description="The same for metadata.")

    @field_validator("image_base64_path", "image_url_path", "overlay_text_path")
    @classmethod
    def _path(cls, path: str) -> str:
        if not _PATH.fullmatch(path):
            raise ValueError("join keys, list positions or * with dots, as in media.*.url")
        return path

    @field_validator("id_path", "post_id_path", "caption_path", "metadata_path")
    @classmethod
    def _path_to_one(cls, path: str) -> str:
        if "*" in path or not _PATH.fullmatch(path):
            raise ValueError("join keys and list positions with dots, as in a.b.0.c, with no *")
        return path

    @model_validator(mode="after")
    def _words_for_each_image(self) -> Self:
        lists = {path.count("*") for path in (self.image_base64_path, self.image_url_path)}
        if self.overlay_text_path.count("*") not in {0, *lists}:
            raise ValueError("--overlay-text-path needs as many * as the path of its images.")
        return self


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


def in_clear(url: str | None) -> bool:
    """Whether what is sent there leaves this machine without TLS."""
    elsewhere = r"(?i)http://(?!(localhost|127\.0\.0\.1|\[::1\])([:/]|$))"
    return re.match(elsewhere, url or "") is not None


def _is_address(text: str) -> bool:
    match = re.fullmatch(_HOST + _PORT, text)
    return match is not None and int(match["port"] or 0) <= 65535
