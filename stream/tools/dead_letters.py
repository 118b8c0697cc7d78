"""Reading dead letters, and bringing their posts back."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import aclosing
from dataclasses import dataclass
from datetime import datetime

from aiokafka import AIOKafkaConsumer, TopicPartition, errors

from memetag.models.post import Source
from memetag.stream.kafka import clients as kafka
from memetag.stream.kafka.outbox import Outbox
from memetag.stream.settings import KafkaSettings
from memetag.stream.tools import client
from memetag.stream.wire.records import Record, Trail

INVALID_FEEDBACK = "invalid_feedback"

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Selection:
    """An empty part selects everything."""

    codes: Collection[str] = ()
    ids: Collection[str] = ()
    since: datetime | None = None


@dataclass(frozen=True)
class DeadLetter:
    record: Record  # as it stands in the dead-letter topic
    trail: Trail


async def read(settings: KafkaSettings, selection: Selection) -> AsyncGenerator[DeadLetter, None]:
    async with aclosing(client.records(settings, settings.dead_letters_topic)) as records:
        async for record in records:
            if not (trail := Trail.read(record)):
                log.warning("%s is not a dead letter", record.source)
            elif (
                (not selection.codes or trail.code in selection.codes)
                and (not selection.ids or trail.id in selection.ids)
                and not (
                    selection.since and record.posted_at and record.posted_at < selection.since
                )
            ):
                yield DeadLetter(record, trail)


async def replay(
    settings: KafkaSettings, selection: Selection, report: Callable[[Trail, str | None], None]
) -> None:
    """Send each selected post to the workers once. `report` hears of each, with any problem.

    They go through the retry topic, since others may read the posts topic too, and they keep
    their place in it as their `source`.
    """
    await kafka.partitions(settings, [settings.retries])
    seen: set[Source] = set()
    async with (
        kafka.new_producer(settings) as producer,
        kafka.new_consumer(settings, auto_offset_reset="none", fetch_max_wait_ms=50) as consumer,
        aclosing(read(settings, selection)) as letters,
    ):
        outbox = Outbox(producer, settings)
        async for letter in letters:
            trail = letter.trail
            # Feedback that was refused would be again: its sender must correct it.
            if trail.source in seen or trail.code == INVALID_FEEDBACK:
                continue
            seen.add(trail.source)
            record = await _original(consumer, trail) if trail.pointer else letter.record
            if record is None:
                report(trail, f"the original is no longer at {trail.source}")
            elif await outbox.retry(record, Trail.start(trail.restore(record))):
                report(trail, None)
            else:
                report(trail, f"it is too large for {settings.retries}; raise max.message.bytes")


async def _original(consumer: AIOKafkaConsumer, trail: Trail) -> Record | None:
    source = trail.source
    if source.topic not in await consumer.topics():
        return None
    partition = TopicPartition(source.topic, source.partition)
    consumer.assign([partition])
    consumer.seek(partition, source.offset)
    try:
        async with asyncio.timeout(30):
            found = await consumer.getone()
    except (errors.OffsetOutOfRangeError, TimeoutError):
        return None
    record = kafka.to_record(found)
    # If the topic has been made again, another post stands at that offset.
    return record if (record.source, record.posted_at) == (source, trail.posted_at) else None
