"""From the feedback topic to the bank. An offset is committed once the bank topic has the result.

The workers share this in a group of their own, so that a decision never waits behind posts.
"""

import asyncio
import logging
from typing import NoReturn

from aiokafka import AIOKafkaConsumer, TopicPartition, errors

from memetag.models.bank.feedback import Feedback
from memetag.models.errors import BadPost
from memetag.stream import logs, metrics
from memetag.stream.bank.decisions import inherit
from memetag.stream.bank.feedback_images import FeedbackImages
from memetag.stream.bank.replica import Replica
from memetag.stream.kafka import clients as kafka
from memetag.stream.kafka.outbox import Outbox
from memetag.stream.wire.records import Record

_FETCH_RECORDS = 32  # each may hold an image, and posts wait while that is decoded

log = logging.getLogger(__name__)


class FeedbackReader:
    def __init__(self, replica: Replica, images: FeedbackImages, outbox: Outbox) -> None:
        self._replica = replica
        self._images = images
        self._outbox = outbox
        self._committed: dict[TopicPartition, int] = {}

    async def run(self, consumer: AIOKafkaConsumer) -> NoReturn:
        """`consumer` has subscribed. Taking a record twice changes nothing."""
        while True:
            fetched = await consumer.getmany(timeout_ms=1000, max_records=_FETCH_RECORDS)
            async with asyncio.TaskGroup() as tasks:
                for items in fetched.values():
                    for item in items:
                        tasks.create_task(self._take(kafka.to_record(item)))
            try:
                await self._commit(consumer)
            except (errors.CommitFailedError, errors.IllegalStateError) as error:
                log.warning("Feedback not committed (%s): it will come again", type(error).__name__)

    async def _commit(self, consumer: AIOKafkaConsumer) -> None:
        """Never past an image that waits, so that the next worker looks at it if this one ends."""
        positions = {p: await consumer.position(p) for p in consumer.assignment()}
        ours = consumer.assignment() & positions.keys()
        lags = ((consumer.last_stable_offset(p) or 0) - positions[p] for p in ours)
        metrics.FEEDBACK_LAG.set(sum(max(0, lag) for lag in lags))
        offsets = {p: min([positions[p], *self._images.waiting(p)]) for p in ours}
        if offsets and offsets != self._committed:
            await consumer.commit(offsets)
            self._committed = offsets

    async def _take(self, record: Record) -> None:
        try:
            feedback = Feedback.parse(record.value or b"")
            entry = feedback.entry(feedback.dated(record.posted_at))
        except BadPost as problem:
            await self._outbox.refuse(record, problem)
            metrics.FEEDBACK.labels("refused").inc()
            log.warning("Refused feedback: %s", problem, extra=logs.about(record))
            return
        replica = self._replica
        applied = await replica.write(inherit(entry, replica.decisions.standing(entry.key)))
        await self._images.offer(feedback, record.source)
        metrics.FEEDBACK.labels("applied" if applied else "stale").inc()
        outcome = entry.decision if applied else "a later decision stands"
        log.info("Feedback on %s: %s", entry.key, outcome, extra=logs.about(record))
