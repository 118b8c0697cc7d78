"""Reading dead letters, and bringing their posts back."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import aclosing, suppress
from dataclasses import dataclass
from datetime import datetime

from memetag.models.post import Source
from memetag.stream.kafka.clients import new_consumer, new_producer, record_at
from memetag.stream.kafka.hooks import KafkaConsumer
from memetag.stream.kafka.outbox import Outbox
from memetag.stream.kafka.topics import partitions_of, read_topic
from memetag.stream.settings import KafkaSettings
from memetag.stream.wire.records import History, Record

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Selection:
    """An empty part selects everything."""

    codes: Collection[str] = ()
    ids: Collection[str] = ()
    since: datetime | None = None


async def read(
    settings: KafkaSettings, selection: Selection
) -> AsyncGenerator[tuple[Record, History], None]:
    """Each letter as it stands in the dead-letter topic, and what its headers say."""
    codes, ids, since = selection.codes, selection.ids, selection.since
    async with aclosing(read_topic(settings, settings.dead_letters_topic)) as letters:
        async for letter in letters:
            if since and letter.posted_at and letter.posted_at < since:
                continue
            if not (history := History.read(letter)):
                log.warning("%s is not a dead letter", letter.source)
            elif (not codes or history.code in codes) and (not ids or history.id in ids):
                yield letter, history


async def replay(
    settings: KafkaSettings, selection: Selection, report: Callable[[str, str | None], None]
) -> None:
    """Send each selected post to the workers once. `report` hears each id, with any problem.

    They go through the retry topic, since others may read the posts topic too, and they keep
    their place in it as their `source`.
    """
    await partitions_of(settings, [settings.retries])
    seen: set[Source] = set()
    async with (
        new_producer(settings) as producer,
        new_consumer(settings, auto_offset_reset="none", fetch_max_wait_ms=50) as consumer,
        aclosing(read(settings, selection)) as letters,
    ):
        outbox = Outbox(producer, settings)
        async for letter, history in letters:
            # Feedback that was refused would be again: its sender must correct it.
            if history.source in seen or history.code == "invalid_feedback":
                continue
            seen.add(history.source)
            record = await _original(consumer, history) if history.pointer else letter
            problem = None
            if record is None:
                problem = f"the original is no longer at {history.source}."
            elif not await outbox.retry(record, History.start(history.restore(record))):
                problem = f"it is too large for {settings.retries}; raise max.message.bytes."
            report(history.id or str(history.source), problem)


async def _original(consumer: KafkaConsumer, history: History) -> Record | None:
    if history.topic in await consumer.topics():
        with suppress(TimeoutError):
            record = await asyncio.wait_for(record_at(consumer, history.source), 30)
            # If the topic has been made again, another post stands at that offset.
            return record if record and record.posted_at == history.posted_at else None
    return None
