"""The topics, and how to reach Kafka."""

from typing import Literal, Self

from pydantic import Field, FilePath, SecretStr, field_validator, model_validator

from memetag.models.settings import Settings
from memetag.stream.settings.oauth import OAuthSettings
from memetag.stream.settings.values import Days, Name, is_address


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
        if not all(is_address(address.lower()) for address in addresses):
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
