"""What the topics may still hold of an image that is forgotten. Kafka cannot delete one record."""

from collections.abc import Iterator, Mapping
from datetime import datetime

from memetag.stream.kafka.topics import Topic
from memetag.stream.settings import TopicSettings


def remains(
    settings: TopicSettings, topics: Mapping[str, Topic], now: datetime
) -> Iterator[tuple[str, str, str]]:
    """For each topic that exists: its name, what it may hold, and until when."""
    holds = {
        settings.posts_topic: "the image or its link",
        settings.retries: "the image or its link",
        settings.dead_letters_topic: "the image or its link",
        settings.feedback_topic: "decisions, and the image if it was sent",
        settings.verdicts_topic: "its words, hashes and scores",
        settings.flagged_topic: "its words, hashes and scores",
    }
    for name, what in holds.items():
        if topic := topics.get(name):
            yield name, what, _until_deleted(topic, now)
    if bank := topics.get(settings.bank_topic):
        yield bank.name, "the old entries: their words and PDQ hash", _until_compacted(bank, now)
        yield bank.name, "its and its captions' sha256, so that old feedback stays void", "for good"


def _until_deleted(topic: Topic, now: datetime) -> str:
    if not topic.configs:
        return "for a time that is unknown: grant DescribeConfigs"
    if (stay := topic.longest_stay) is None:
        return "for good: set the topic's retention.ms"
    return f"until {now + stay:%Y-%m-%d %H:%M} UTC"


def _until_compacted(topic: Topic, now: datetime) -> str:
    if not topic.configs:
        return "until it is compacted"
    if (lag := topic.compaction_lag) is None:
        return "with no bound: set cleanup.policy=compact and max.compaction.lag.ms"
    # Only a write closes a segment, and an open one is never compacted.
    return f"until the bank's first change after {now + lag:%Y-%m-%d %H:%M} UTC"
