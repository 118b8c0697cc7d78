"""The platform's side of the topics: posting images and reading what comes back."""

import asyncio
import base64
import json
import logging
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing
from pathlib import Path

from aiokafka import AIOKafkaProducer

from memetag.models.errors import BadPost
from memetag.models.images.files import read_image
from memetag.models.verdict import Verdict
from memetag.stream.inference.batching import Limiter, Slot
from memetag.stream.kafka.clients import new_producer
from memetag.stream.kafka.outbox import TOO_LARGE
from memetag.stream.kafka.topics import partitions_of, read_topic
from memetag.stream.settings import MAX_MESSAGE_BYTES, MAX_RECORD_BYTES, KafkaSettings
from memetag.stream.wire.parser import is_json

log = logging.getLogger(__name__)


async def submit(
    settings: KafkaSettings,
    posts: Iterable[tuple[str, Sequence[Path]]],
    report: Callable[[str, BadPost | None], None],
    *,
    caption: str | None = None,
    as_json: bool = False,
) -> None:
    """Send each post's files under its id. `report` hears when the broker has it, or why not."""
    await partitions_of(settings, [settings.posts_topic])
    slots = Limiter(64, MAX_MESSAGE_BYTES)

    async def send(producer: AIOKafkaProducer, name: str, value: bytes, slot: Slot) -> None:
        try:
            await producer.send_and_wait(settings.posts_topic, value, name.encode())
        except TOO_LARGE:
            fix = f"raise max.message.bytes to {MAX_MESSAGE_BYTES}"
            report(name, BadPost("too_large", f"Too large for {settings.posts_topic}: {fix}."))
        else:
            report(name, None)
        slot.close()

    async with new_producer(settings) as producer, asyncio.TaskGroup() as sending:
        for name, files in posts:
            try:
                value = await asyncio.to_thread(_value, name, files, caption, as_json)
            except BadPost as problem:
                report(name, problem)
                continue
            sending.create_task(send(producer, name, value, await slots.acquire(len(value))))


def _value(name: str, files: Sequence[Path], caption: str | None, as_json: bool) -> bytes:
    images = [read_image(file) for file in files]
    alone = len(images) == 1 and not caption
    # Raw, a file that holds JSON would be taken for a post, and answered under its id.
    if alone and not (is_json(images[0]) or (as_json and images[0])):
        return images[0]
    parts = [{"image_base64": base64.b64encode(image).decode()} for image in images]
    fields = parts[0] if alone else {"images": parts, "caption": caption}
    if len(value := json.dumps({"id": name, **fields}).encode()) > MAX_RECORD_BYTES:
        limit = f"{MAX_RECORD_BYTES >> 20} MB"
        raise BadPost(
            "too_large", f"As base64, the post is over {limit}: post links to its images."
        )
    return value


async def verdicts(
    settings: KafkaSettings, topic: str, *, from_start: bool = True, follow: bool = False
) -> AsyncGenerator[Verdict, None]:
    async with aclosing(read_topic(settings, topic, from_start=from_start, follow=follow)) as read:
        async for record in read:
            try:
                yield Verdict.model_validate_json(record.value or b"")
            except ValueError:
                log.warning("%s is not a verdict", record.source)
