"""From the feedback topic to the bank. An offset is committed once the bank topic has the result.

The workers share this in a group of their own, so that a decision never waits behind posts.
"""

import asyncio
import logging
from datetime import UTC, datetime, timedelta
from typing import NoReturn

from aiokafka import AIOKafkaConsumer, errors

from memetag.models.assessment import Assessment
from memetag.models.errors import BadPost
from memetag.models.feedback import Feedback
from memetag.models.post import Content
from memetag.stream import kafka, logs, metrics
from memetag.stream.assessor import Assessor
from memetag.stream.decisions import inherit
from memetag.stream.outbox import Outbox
from memetag.stream.records import Record
from memetag.stream.replica import Replica

_FETCH_RECORDS = 32  # each may hold an image for the models, and the next decision waits for them
_CLOCK_SKEW = timedelta(minutes=1)

log = logging.getLogger(__name__)


class FeedbackReader:
    def __init__(self, replica: Replica, assessor: Assessor, outbox: Outbox) -> None:
        self._replica = replica
        self._assessor = assessor
        self._outbox = outbox

    async def run(self, consumer: AIOKafkaConsumer) -> NoReturn:
        """`consumer` has subscribed. Taking a record twice changes nothing."""
        while True:
            fetched = await consumer.getmany(timeout_ms=1000, max_records=_FETCH_RECORDS)
            if not fetched:
                continue
            async with asyncio.TaskGroup() as tasks:
                for items in fetched.values():
                    for item in items:
                        tasks.create_task(self._take(kafka.to_record(item)))
            try:
                await consumer.commit({p: items[-1].offset + 1 for p, items in fetched.items()})
            except (errors.CommitFailedError, errors.IllegalStateError) as error:
                log.warning("Feedback not committed (%s): it will come again", type(error).__name__)

    async def _take(self, record: Record) -> None:
        try:
            feedback = Feedback.parse(record.value or b"")
        except BadPost as problem:
            await self._outbox.refuse(record, problem)
            metrics.FEEDBACK.labels("refused").inc()
            log.warning("Refused feedback: %s", problem, extra=logs.about(record))
            return
        now, replica = datetime.now(UTC), self._replica
        # The record's own time is the same on each delivery, so it is trusted within reason.
        sent = record.posted_at or now
        entry = feedback.entry(received=sent if sent < now + _CLOCK_SKEW else now)
        applied = await replica.write(inherit(entry, replica.decisions.standing(entry.key)))
        if replica.incomplete(entry.key):
            await self._look_at(feedback)
        metrics.FEEDBACK.labels("applied" if applied else "stale").inc()
        outcome = entry.decision if applied else "a later decision stands"
        log.info("Feedback on %s: %s", entry.key, outcome, extra=logs.about(record))

    async def _look_at(self, feedback: Feedback) -> None:
        """So that the block covers copies. Failing this, it will once the image is posted again."""
        if not feedback.image:
            if known := await self._assessor.recall(feedback.key):
                await self._replica.complete(feedback.key, known)
            return
        finding = await self._assessor.assess(Content(image=feedback.image))
        if isinstance(finding.result, Assessment):
            await self._replica.complete(feedback.key, finding.result)
        else:
            log.warning("The block of %s covers no copies: %s", feedback.key, finding.result)
