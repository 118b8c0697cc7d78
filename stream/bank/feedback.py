"""From the feedback topic to the bank. An offset is committed once the bank topic has the result.

The workers share this in a group of their own, so that a decision never waits behind posts. Nor
does it wait for the models: a blocked image is looked at later, for the signature by which
its copies are known. Failing that, a block covers copies once its image is posted again.
"""

import asyncio
import logging
from collections import defaultdict
from typing import NoReturn

from aiokafka import TopicPartition, errors

from memetag.models.bank.entry import Entry, image_of
from memetag.models.bank.feedback import Feedback
from memetag.models.errors import BadPost
from memetag.models.post import Content, Source
from memetag.stream import metrics
from memetag.stream.bank.replica import Replica
from memetag.stream.inference.assessor import Assessor
from memetag.stream.kafka.clients import record_at, to_record
from memetag.stream.kafka.group import GroupConsumer
from memetag.stream.kafka.hooks import KafkaConsumer
from memetag.stream.kafka.outbox import Outbox
from memetag.stream.wire.records import Record

_FETCH_RECORDS = 32  # each may hold an image, and posts wait while that is decoded
_MOST_IMAGES = 10_000

log = logging.getLogger(__name__)


class FeedbackReader:
    def __init__(self, replica: Replica, assessor: Assessor, outbox: Outbox) -> None:
        self._replica = replica
        self._assessor = assessor
        self._outbox = outbox
        self._committed: dict[TopicPartition, int] = {}
        # Only each image's place in the topic, so that a long queue takes little memory.
        # The newest first, so that a moderator's block does not wait behind a folder's.
        self._images = asyncio.LifoQueue[tuple[str, Source]](_MOST_IMAGES)
        self._queued: defaultdict[tuple[str, int], set[int]] = defaultdict(set)  # their offsets
        metrics.FEEDBACK_IMAGES.set_function(lambda: sum(map(len, self._queued.values())))

    async def run(self, consumer: GroupConsumer) -> NoReturn:
        """`consumer` has subscribed."""
        while True:
            fetched = await consumer.getmany(timeout_ms=1000, max_records=_FETCH_RECORDS)
            async with asyncio.TaskGroup() as tasks:
                for items in fetched.values():
                    for item in items:
                        tasks.create_task(self.apply(to_record(item)))
            try:
                await self._commit(consumer)
            except (errors.CommitFailedError, errors.IllegalStateError) as error:
                log.warning("Feedback not committed (%s): it will come again", type(error).__name__)

    async def apply(self, record: Record) -> None:
        """Applying a record twice changes nothing."""
        try:
            feedback = Feedback.parse(record.value or b"")
            entry = feedback.entry(feedback.dated(record.posted_at))
        except BadPost as problem:
            await self._outbox.dead_letter(record, code=problem.code, message=problem.message)
            metrics.FEEDBACK.labels("refused").inc()
            log.warning("Refused feedback: %s", problem, extra=record.for_log())
            return
        if isinstance(entry, Entry) and entry.overlay_sha256:
            seen = await self._assessor.recall(entry.key)
            entry = entry.with_caption(seen.text if seen else None)
        applied = await self._replica.write(entry, feedback.moderator, feedback.reason)
        if self._replica.incomplete(entry.key):
            await self._complete(entry.key, feedback, record.source)
        metrics.FEEDBACK.labels("applied" if applied else "stale").inc()
        outcome = feedback.decision if applied else "a later decision stands"
        log.info("Feedback on %s: %s", entry.key, outcome, extra=record.for_log())

    async def look_at_images(self, consumer: KafkaConsumer) -> NoReturn:
        """`consumer` is in no group, and resets no offset."""
        while True:
            key, source = await self._images.get()
            if self._replica.incomplete(key):
                await self._look_at(key, await record_at(consumer, source))
            self._queued[source.topic, source.partition].remove(source.offset)

    async def _commit(self, consumer: GroupConsumer) -> None:
        """Never past an image that waits, so that the next worker looks at it if this one ends."""
        positions = consumer.consumed()  # `position` counts records that a rebalance has dropped
        lags = ((consumer.highwater(p) or 0) - at for p, at in positions.items())
        metrics.FEEDBACK_LAG.set(sum(max(0, lag) for lag in lags))
        offsets = {p: min([at, *self._queued[p]]) for p, at in positions.items()}
        if offsets and offsets != self._committed:
            await consumer.commit(offsets)
            self._committed = offsets

    async def _complete(self, key: str, feedback: Feedback, source: Source) -> None:
        """Waits only for Redis, or for a place in a full queue."""
        queued = self._queued[source.topic, source.partition]
        if not feedback.image:
            for each in dict.fromkeys([feedback.content_key, feedback.key]):
                if self._replica.incomplete(key) and (seen := await self._assessor.recall(each)):
                    await self._replica.complete(feedback.key, seen, overlaid=each != feedback.key)
        elif source.offset not in queued:  # a rebalance brings it again
            queued.add(source.offset)
            await self._images.put((key, source))

    async def _look_at(self, key: str, record: Record | None) -> None:
        if not record or not (image := _image_in(record, image_of(key))):
            log.warning("The block of %s covers no copies: Kafka has deleted its record", key)
            return
        # With its caption, since a template without words is not encoded.
        words = entry.overlay_text if (entry := self._replica.incomplete(key)) else None
        seen = (await self._assessor.assess(Content(image=image, overlay_text=words))).result
        if isinstance(seen, BadPost):
            log.warning("The block of %s covers no copies: %s", key, seen)
        await self._replica.complete(image_of(key), seen, overlaid=bool(words))


def _image_in(record: Record, sha256: str) -> bytes | None:
    """In a topic that was deleted and made again, any other record may have taken its offset."""
    try:
        feedback = Feedback.parse(record.value or b"")
    except BadPost:
        return None
    return feedback.image if feedback.key == sha256 else None
