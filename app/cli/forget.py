"""`memetag forget`: delete what is kept of an image."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Annotated

import typer

from memetag.cli.bank import key_of, key_or_file
from memetag.cli.options import with_settings
from memetag.cli.output import printable, stderr
from memetag.models.bank.entry import PDQ_KEY, image_of
from memetag.models.errors import SetupError
from memetag.models.settings import CacheSettings
from memetag.stream.bank import commands
from memetag.stream.cases import cases
from memetag.stream.kafka.clients import run
from memetag.stream.kafka.topics import Topic, describe_topics
from memetag.stream.settings import BankSettings, KafkaSettings, RedisSettings
from memetag.trainer.data import database


@with_settings
def forget(
    image: Annotated[
        str, typer.Argument(metavar="SHA256", help="From the image's verdict, or its file.")
    ],
    *,
    settings: KafkaSettings,
    bank: BankSettings,
    redis: RedisSettings,
    local: CacheSettings,
) -> None:
    """Delete an image from the bank, Redis and the trainer's store, and say what remains."""
    sha256, folder = image_of(key_of(key_or_file(image))), local.cache_dir
    if sha256.startswith(PDQ_KEY):
        raise SetupError("A listed hash names no image: use `memetag bank remove`.")

    # The bank comes first: feedback that it has yet to take could put the image in the cache.
    places: dict[str, Callable[[], int]] = {
        "the bank": lambda: run(
            settings, commands.forget(settings, sha256, use_bank=bank.use_bank)
        ),
        "Redis": lambda: run(settings, cases.forget(redis, sha256)),
        f"the trainer's store in {folder}": lambda: database.forget(folder, sha256),
    }
    failed = []
    for place, delete in places.items():
        try:
            print(printable(f"Deleted from {place}: {delete()}"), flush=True)
        except SetupError as error:  # one server that is down must not keep the others from it
            failed.append(place)
            stderr.print(printable(f"Not deleted from {place}. {error}"))
    if failed:
        raise SetupError(f"The image may still be in {' and '.join(failed)}: run this again.")

    topics = run(settings, describe_topics(settings, settings.topics))
    width = max(map(len, topics), default=0)
    print("Kafka cannot delete one record, so these may remain:")
    for topic, what, until in _traces(settings, topics):
        print(f"  {topic:<{width}}  {what}, {until}")
    print("Exported files and trained bundles are not changed.")


def _traces(settings: KafkaSettings, topics: dict[str, Topic]) -> Iterator[tuple[str, str, str]]:
    """For each topic that exists: its name, what it may hold, and until when."""
    now = datetime.now(UTC)
    holds = {
        settings.posts_topic: "the image or its link",
        settings.retries: "the image or its link",
        settings.dead_letters_topic: "the image or its link",
        settings.feedback_topic: "decisions, and the image if it was sent",
        settings.verdicts_topic: "its words, hashes and scores",
        settings.flagged_topic: "its words, hashes and scores",
        settings.window: "its words, hashes and scores, which no revision will repeat",
    }
    for name, what in holds.items():
        if topic := topics.get(name):
            yield name, what, _until_deleted(topic, now)
    if bank := topics.get(settings.bank_topic):
        yield bank.name, "the old entries and their history", _until_compacted(bank, now)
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
