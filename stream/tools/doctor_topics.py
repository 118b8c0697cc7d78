"""Which of a topic's settings would harm a worker. Many that differ from memetag's own do not."""

from collections.abc import Iterator
from typing import Literal

from memetag.stream.kafka.topics import Topic, holds_images, size_limit
from memetag.stream.settings import TopicSettings

Level = Literal["ok", "warning", "fault"]
Remark = tuple[Level, str]

_VERDICT_BYTES = 1_000_000  # the largest verdict, or dead letter without its image


def judge_topic(settings: TopicSettings, topic: Topic | None, brokers: int) -> list[Remark]:
    if topic is None:
        fix = "Run `memetag topics create`, or correct its setting."
        return [("fault", f"is missing, or hidden by ACLs. {fix}")]
    remarks = list(_layout(settings, topic, brokers))
    if topic.configs:
        remarks += [*_size(settings, topic), *_keeping(settings, topic)]
    else:
        remarks.append(("warning", "its limits cannot be read. Grant DescribeConfigs on it."))
    return remarks or [("ok", str(topic))]


def _layout(settings: TopicSettings, topic: Topic, brokers: int) -> Iterator[Remark]:
    if topic.leaderless:
        yield "fault", f"{topic.leaderless} partitions have no leader. Start their brokers."
    if topic.replication == 1 and brokers > 1:
        yield "warning", "has one copy, which a lost broker takes with it. Add replicas."
    if topic.name == settings.posts_topic and topic.partitions == 1:
        yield "warning", "has one partition, so only one worker can read it. Add partitions."


def _size(settings: TopicSettings, topic: Topic) -> Iterator[Remark]:
    has, wanted = topic.max_message_bytes, size_limit(settings, topic.name)
    told = f"takes records of only {has:,} bytes"
    inputs = (settings.posts_topic, settings.feedback_topic)  # their limit is the producer's affair
    if has < _VERDICT_BYTES and topic.name not in inputs:
        yield "fault", f"{told}. Set max.message.bytes={wanted}."
    elif has < wanted and holds_images(settings, topic.name):
        yield "warning", f"{told}. For the largest images, set max.message.bytes={wanted}."


def _keeping(settings: TopicSettings, topic: Topic) -> Iterator[Remark]:
    if topic.name == settings.bank_topic:
        if topic.deletes:
            yield "fault", "retention deletes moderators' decisions. Set cleanup.policy=compact."
        elif topic.compaction_lag is None:
            fix = "Set cleanup.policy=compact and max.compaction.lag.ms."
            yield "warning", f"a removed entry may stay on disk. {fix}"
    elif "compact" in topic.cleanup and holds_images(settings, topic.name):
        yield "fault", "compaction drops records that share a key. Set cleanup.policy=delete."
    elif topic.retention is None:
        yield "warning", "keeps records for ever. Set cleanup.policy=delete and retention.ms."
    elif topic.name == settings.posts_topic and topic.limited_in_size:
        yield "warning", "a backlog over retention.bytes is deleted unjudged. Check that it fits."
