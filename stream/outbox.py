"""All that a worker writes to Kafka. Each call returns once the broker has acknowledged it."""

import asyncio
import logging
import time

from aiokafka import AIOKafkaProducer, errors

from memetag.models.errors import SetupError
from memetag.models.verdict import FLAGGED, Verdict
from memetag.stream import metrics
from memetag.stream.records import Headers, Record, Trail
from memetag.stream.settings import TopicSettings
from memetag.stream.wire import MAX_ID_CHARS

TOO_LARGE = (errors.MessageSizeTooLargeError, errors.RecordListTooLargeError)

log = logging.getLogger(__name__)


class Outbox:
    def __init__(self, producer: AIOKafkaProducer, topics: TopicSettings) -> None:
        self._producer = producer
        self._topics = topics
        self._turn = asyncio.Semaphore(32)
        self._quiet_until = 0.0

    async def publish(self, verdict: Verdict, record: Record) -> None:
        started = time.monotonic()
        key, value = verdict.id.encode(), verdict.model_dump_json().encode()
        # The verdict goes last, so whoever sees it can count on finding the rest.
        if verdict.error:
            update = {"id": verdict.id, **dict(verdict.error)}
            await self._dead_letter(record, Trail.start(record).model_copy(update=update))
        if verdict.decision in FLAGGED:
            await self._must_send(self._topics.flagged_topic, key, value)
        await self._must_send(self._topics.verdicts_topic, key, value)
        metrics.STAGE.labels("publish").observe(time.monotonic() - started)
        metrics.count(verdict)

    async def retry(self, record: Record, trail: Trail) -> bool:
        """False if the record is too large for the retry topic."""
        headers = trail.headers(record.headers)
        return await self._send(self._topics.retries, record.key, record.value, headers)

    async def _dead_letter(self, record: Record, trail: Trail) -> None:
        topic = self._topics.dead_letters_topic
        if not await self._send(topic, record.key, record.value, trail.headers(record.headers)):
            key = record.key if len(record.key or b"") <= MAX_ID_CHARS else None
            pointer = trail.model_copy(update={"pointer": True})
            await self._must_send(topic, key, b"", pointer.headers())

    async def _must_send(
        self, topic: str, key: bytes | None, value: bytes, headers: Headers = ()
    ) -> None:
        if not await self._send(topic, key, value, headers):
            raise SetupError(
                f"{topic} refuses a record of {len(value)} bytes: raise its max.message.bytes to "
                "Kafka's default of 1 MB."
            )

    async def _send(
        self, topic: str, key: bytes | None, value: bytes | None, headers: Headers
    ) -> bool:
        """False if too large. Tries for as long as the fault may pass: `Monitor` sets the limit."""
        if key is None and value is None:
            value = b""  # aiokafka sends no record without either
        while True:
            try:
                # When a batch fills, aiokafka wakes every waiting sender to let a few of them in.
                async with self._turn:
                    sent = await self._producer.send(topic, value, key, headers=list(headers))
                await sent
            except TOO_LARGE:
                return False
            except errors.KafkaError as error:
                if not (error.retriable or isinstance(error, errors.KafkaTimeoutError)):
                    raise
                if time.monotonic() > self._quiet_until:
                    self._quiet_until = time.monotonic() + 10
                    log.warning("Cannot write to %s, and will try again: %s", topic, error)
                await asyncio.sleep(1)
            else:
                return True
