"""`memetag topics create`, read back with another client."""

import asyncio
import uuid
from datetime import timedelta

import pytest
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic
from kafka_rig import until

from memetag.models.errors import SetupError
from memetag.stream.kafka.topics import describe_topics, plan
from memetag.stream.settings import MAX_MESSAGE_BYTES, KafkaSettings, LayoutSettings, WorkerSettings
from memetag.stream.worker import _prepare_bank

ROLES = ("posts", "verdicts", "flagged", "dead_letters", "retries", "feedback", "bank", "window")
DAY = 86_400_000


@pytest.fixture
def names():
    prefix = uuid.uuid4().hex[:8]
    return {role: f"{prefix}.{role}" for role in ROLES}


@pytest.fixture
def admin(stack):
    return AdminClient({"bootstrap.servers": stack.kafka.address, "log_level": 0})


@pytest.fixture
def create(stack, names, run_memetag):
    flags = [f"--{role.replace('_', '-')}-topic={name}" for role, name in names.items()]
    return lambda *more: run_memetag(
        "topics", "create", "--brokers", stack.kafka.address, *flags, *more
    )


def own_configs(admin, name):
    """Those set on the topic itself, and not inherited from the broker."""
    (future,) = admin.describe_configs([ConfigResource("topic", name)]).values()
    return {key: entry.value for key, entry in future.result().items() if entry.source == 1}


def make(admin, name, partitions, configs):
    admin.create_topics([NewTopic(name, partitions, config=configs)])[name].result()
    until(lambda: name in admin.list_topics(timeout=30).topics)


def test_topics_are_made_with_their_own_retention_and_limits(create, admin, names):
    first = create("--partitions=2", "--replication=1", "--flagged-retention-days=0.5")
    assert (first.returncode, first.stderr) == (0, "")
    assert [line.split()[0] for line in first.stdout.splitlines()] == ["created"] * len(ROLES)

    topics = admin.list_topics(timeout=30).topics
    partitions = {role: len(topics[name].partitions) for role, name in names.items()}
    assert partitions == dict.fromkeys(ROLES, 2) | {"bank": 1, "window": 1}
    configs = {role: own_configs(admin, name) for role, name in names.items()}
    bank = configs.pop("bank")
    assert bank["cleanup.policy"] == "compact"
    assert int(bank["max.compaction.lag.ms"]) == int(bank["delete.retention.ms"]) == DAY
    days = {role: int(config["retention.ms"]) / DAY for role, config in configs.items()}
    assert days == {
        "posts": 7,
        "retries": 7,
        "verdicts": 7,
        "flagged": 0.5,
        "dead_letters": 14,
        "feedback": 90,
        "window": 1,
    }
    large = {r for r, c in configs.items() if int(c["max.message.bytes"]) == MAX_MESSAGE_BYTES}
    assert large == {"posts", "retries", "dead_letters", "feedback", "window"}

    second = create("--partitions=2", "--replication=1", "--flagged-retention-days=0.5")
    assert (second.returncode, second.stderr) == (0, "")
    assert second.stdout == first.stdout.replace("created ", "exists  ")


def test_a_topic_that_exists_is_left_alone_and_its_differences_are_told(create, admin, names):
    make(admin, names["posts"], 1, {"retention.ms": "-1"})
    result = create("--partitions=2")
    assert result.returncode == 0
    assert f"differs  {names['posts']}: partitions is 1, not 2\n" in result.stdout
    assert f"differs  {names['posts']}: retention.ms is -1, not {7 * DAY}\n" in result.stdout
    assert f"differs  {names['verdicts']}" not in result.stdout
    assert own_configs(admin, names["posts"]) == {"retention.ms": "-1"}


def test_more_copies_than_brokers_is_one_line(create):
    result = create("--replication=3")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert "replication factor" in line and "--replication" in line


def test_three_copies_need_two_in_step():
    settings = KafkaSettings()
    topic = plan(settings, settings.verdicts_topic, LayoutSettings(replication=3))
    assert topic.configs["min.insync.replicas"] == "2"


@pytest.mark.parametrize(
    ("configs", "days"),
    [
        ({"retention.ms": str(2 * DAY), "segment.ms": str(DAY)}, 3),
        ({}, 14),  # the broker's week, twice
        ({"retention.ms": "-1"}, None),
        ({"retention.ms": str(2**63 - 1)}, None),
        ({"cleanup.policy": "compact"}, None),
    ],
)
def test_a_records_longest_stay_is_read_from_the_broker(stack, admin, names, configs, days):
    make(admin, names["posts"], 1, configs)
    found = asyncio.run(describe_topics(stack.settings, [names["posts"], names["bank"]]))
    assert list(found) == [names["posts"]]
    assert found[names["posts"]].longest_stay == (days and timedelta(days=days))


def test_a_worker_refuses_a_bank_that_deletes_by_size(stack, admin, names):
    configs = {"cleanup.policy": "compact,delete", "retention.ms": "-1", "retention.bytes": "9999"}
    make(admin, names["bank"], 1, configs)
    settings = WorkerSettings(brokers=stack.kafka.address, bank_topic=names["bank"])
    with pytest.raises(SetupError, match="would delete"):
        asyncio.run(_prepare_bank(settings))
