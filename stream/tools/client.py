"""The platform's side of the topics: posting images and reading what comes back."""

import asyncio
import base64
import json
import logging
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from pathlib import Path

from aiokafka import AIOKafkaProducer

from memetag.models.errors import BadPost
from memetag.models.images.files import read_image
from memetag.models.verdict import Verdict
from memetag.stream.inference.batching import Room
from memetag.stream.kafka import clients as kafka
from memetag.stream.kafka.outbox import TOO_LARGE
from memetag.stream.settings import MAX_MESSAGE_BYTES, KafkaSettings
from memetag.stream.wire.parser import is_json
from memetag.stream.wire.records import Record

_ADDED_FIELDS = {"overlay_text": None}  # a topic still holds verdicts of 0.2.0, which lack these

log = logging.getLogger(__name__)


async def submit(
    settings: KafkaSettings,
    files: Iterable[tuple[str, Path]],
    report: Callable[[str, BadPost | None], None],
    *,
    as_json: bool = False,
) -> None:
    """Post each file under its name. `report` hears when the broker has it, or why it has not."""
    await kafka.partitions(settings, [settings.posts_topic])
    room = Room(64, MAX_MESSAGE_BYTES)

    async def send(producer: AIOKafkaProducer, name: str, value: bytes) -> None:
        try:
            await producer.send_and_wait(settings.posts_topic, value, name.encode())
        except TOO_LARGE:
            fix = f"raise max.message.bytes to {MAX_MESSAGE_BYTES}"
            report(name, BadPost("too_large", f"Too large for {settings.posts_topic}: {fix}."))
        else:
            report(name, None)
        room.leave(len(value))

    async with kafka.new_producer(settings) as producer, asyncio.TaskGroup() as sending:
        for name, file in files:
            try:
                value = await asyncio.to_thread(read_image, file)
            except BadPost as problem:
                report(name, problem)
                continue
            # Raw, a file that holds JSON would be taken for a post, and answered under its id.
            if is_json(value) or (as_json and value):
                post = {"id": name, "image_base64": base64.b64encode(value).decode()}
                value = json.dumps(post).encode()
            await room.enter(len(value))
            sending.create_task(send(producer, name, value))


async def records(
    settings: KafkaSettings, topic: str, *, from_start: bool = True, follow: bool = False
) -> AsyncGenerator[Record, None]:
    """Read outside any group. Without `follow`, up to where the topic ends now."""
    partitions = await kafka.partitions(settings, [topic])
    start = "earliest" if from_start else "latest"
    async with kafka.new_consumer(settings, auto_offset_reset=start) as consumer:
        ends = await consumer.end_offsets(partitions)
        consumer.assign(partitions)
        while follow or any([await consumer.position(p) < end for p, end in ends.items()]):
            for partition, fetched in (await consumer.getmany(timeout_ms=500)).items():
                for item in fetched:
                    if follow or item.offset < ends[partition]:
                        yield kafka.to_record(item)


async def verdicts(
    settings: KafkaSettings, topic: str, *, from_start: bool = True, follow: bool = False
) -> AsyncGenerator[Verdict, None]:
    async with aclosing(records(settings, topic, from_start=from_start, follow=follow)) as found:
        async for record in found:
            try:
                yield Verdict.model_validate(_ADDED_FIELDS | json.loads(record.value or b""))
            except (ValueError, TypeError, RecursionError):
                log.warning("%s is not a verdict", record.source)
