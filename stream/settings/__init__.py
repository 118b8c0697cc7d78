"""Settings of the stream. Each field is a CLI flag and a MEMETAG_* variable."""

from memetag.stream.settings.kafka import KafkaSettings, LayoutSettings, TopicSettings
from memetag.stream.settings.oauth import OAuthSettings
from memetag.stream.settings.posts import FieldSettings, LinkSettings, WireSettings
from memetag.stream.settings.values import MAX_MESSAGE_BYTES, MAX_RECORD_BYTES, in_clear
from memetag.stream.settings.worker import BankSettings, LogSettings, RedisSettings, WorkerSettings

__all__ = [
    "MAX_MESSAGE_BYTES",
    "MAX_RECORD_BYTES",
    "BankSettings",
    "FieldSettings",
    "KafkaSettings",
    "LayoutSettings",
    "LinkSettings",
    "LogSettings",
    "OAuthSettings",
    "RedisSettings",
    "TopicSettings",
    "WireSettings",
    "WorkerSettings",
    "in_clear",
]
