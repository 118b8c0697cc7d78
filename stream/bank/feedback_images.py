"""Finds the hash and words of a blocked image, so that its block covers copies.

No decision waits for the models. What is queued for them is a record's place in the feedback topic,
and the image is read again at its turn, so a long queue takes little memory.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Collection
from typing import NoReturn

from aiokafka import AIOKafkaConsumer, TopicPartition, errors

from memetag.models.assessment import Assessment
from memetag.models.bank.entry import entry_key, image_of
from memetag.models.bank.feedback import Feedback
from memetag.models.post import Content, Source
from memetag.stream import metrics
from memetag.stream.bank.replica import Replica
from memetag.stream.inference.assessor import Assessor

_MOST_WAITING = 10_000

log = logging.getLogger(__name__)


class FeedbackImages:
    """Failing all this, a block covers copies once its image is posted again."""

    def __init__(self, replica: Replica, assessor: Assessor) -> None:
        self._replica = replica
        self._assessor = assessor
        # The newest first, so that a moderator's block does not wait behind a folder's.
        self._queue = asyncio.LifoQueue[tuple[str, TopicPartition, int]](_MOST_WAITING)
        self._offsets: defaultdict[TopicPartition, set[int]] = defaultdict(set)
        metrics.FEEDBACK_IMAGES.set_function(lambda: sum(map(len, self._offsets.values())))

    def waiting(self, partition: TopicPartition) -> Collection[int]:
        return self._offsets[partition]

    async def offer(self, feedback: Feedback, source: Source) -> None:
        """Waits only for Redis, or for room in a full queue."""
        key = entry_key(feedback.key, feedback.overlay_text)
        partition = TopicPartition(source.topic, source.partition)
        if not self._replica.incomplete(key):
            return
        if not feedback.image:
            for content in dict.fromkeys([feedback.content_key, feedback.key]):
                if self._replica.incomplete(key) and (
                    known := await self._assessor.recall(content)
                ):
                    overlaid = content != feedback.key
                    await self._replica.complete(feedback.key, known, overlaid=overlaid)
        elif source.offset not in self._offsets[partition]:  # a rebalance brings it again
            self._offsets[partition].add(source.offset)
            await self._queue.put((key, partition, source.offset))

    async def run(self, consumer: AIOKafkaConsumer) -> NoReturn:
        """`consumer` is in no group, and resets no offset."""
        while True:
            key, partition, offset = await self._queue.get()
            if self._replica.incomplete(key):
                await self._look_at(key, await _image_at(consumer, partition, offset))
            self._offsets[partition].remove(offset)

    async def _look_at(self, key: str, image: bytes | None) -> None:
        if not image:
            log.warning("The block of %s covers no copies: Kafka has deleted its record", key)
            return
        finding = await self._assessor.assess(Content(image=image))
        if isinstance(finding.result, Assessment):
            await self._replica.complete(image_of(key), finding.result)
        else:
            log.warning("The block of %s covers no copies: %s", key, finding.result)


async def _image_at(
    consumer: AIOKafkaConsumer, partition: TopicPartition, offset: int
) -> bytes | None:
    """None if retention or compaction has taken the record."""
    if consumer.assignment() != {partition}:
        consumer.assign([partition])
    consumer.seek(partition, offset)
    try:
        item = await consumer.getone()
    except errors.OffsetOutOfRangeError:
        return None
    return Feedback.parse(item.value).image if item.offset == offset else None
