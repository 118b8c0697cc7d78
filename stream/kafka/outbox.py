"""All that a worker writes to Kafka. Each call returns once the broker has acknowledged it."""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

from aiokafka import AIOKafkaProducer, errors
from pydantic_core import to_json

from memetag.models.bank.history import BankRecord
from memetag.models.errors import SetupError
from memetag.models.verdict import FLAGGED, Verdict
from memetag.stream import metrics
from memetag.stream.settings import TopicSettings
from memetag.stream.wire.parser import MAX_ID_CHARS
from memetag.stream.wire.records import Headers, History, Record

TOO_LARGE = (errors.MessageSizeTooLargeError, errors.RecordListTooLargeError)

log = logging.getLogger(__name__)


class _Message(NamedTuple):
    key: bytes | None
    value: bytes | None
    headers: Headers = ()
    partition: int | None = None


class Outbox:
    def __init__(self, producer: AIOKafkaProducer, topics: TopicSettings) -> None:
        self._producer = producer
        self._topics = topics
        self._senders = asyncio.Semaphore(32)

    async def publish(self, judged: Sequence[tuple[Verdict, Record]]) -> None:
        started = time.monotonic()
        # The verdict that one of these revises went out early because it was flagged.
        await self._verdicts([(v, record.trace, bool(v.revises)) for v, record in judged])
        metrics.count([verdict for verdict, _ in judged], time.monotonic() - started)
        if log.isEnabledFor(logging.DEBUG):
            for verdict, record in judged:
                log.debug("Judged a post: %s", verdict.decision, extra=record.for_log())

    async def revise(self, revisions: Sequence[tuple[Verdict, Headers, bool]]) -> None:
        """Each with its trace, and whether the verdict that it replaces was flagged."""
        await self._verdicts(revisions)
        for verdict, *_ in revisions:
            metrics.REVISIONS.labels(verdict.decision).inc()

    async def window(self, records: Sequence[tuple[bytes, bytes, Headers]]) -> None:
        topic = self._topics.window
        if await self._send(topic, [_Message(*record, partition=0) for record in records]):
            warning = "A post is too large for %s, and cannot be revised: raise max.message.bytes"
            log.warning(warning, topic, extra={"seldom": True})

    async def dead_letter_post(self, verdict: Verdict, record: Record) -> None:
        """If any of it failed. Call it before `publish`, so that a verdict's letter is there."""
        if failure := verdict.failure:
            await self.dead_letter(record, id=verdict.id, **dict(failure))
            metrics.DEAD_LETTERS.labels(failure.code).inc()
            log.warning("Dead-lettered a post: %s", failure.code, extra=record.for_log())

    async def retry(self, record: Record, history: History) -> bool:
        """False if the record is too large for the retry topic."""
        message = _Message(record.key, record.value, history.headers(record.headers))
        return not await self._send(self._topics.retries, [message])

    async def bank(self, changes: Sequence[BankRecord]) -> None:
        messages = [_Message(change.key.encode(), change.to_bytes()) for change in changes]
        await self._must_send(self._topics.bank_topic, messages)

    async def dead_letter(self, record: Record, **cause: str) -> None:
        """`cause` holds fields of `History`. A record that is too large is only pointed at."""
        topic = self._topics.dead_letters_topic
        history = History.start(record).model_copy(update=cause)
        whole = _Message(record.key, record.value, history.headers(record.headers))
        if await self._send(topic, [whole]):
            key = record.key if len(record.key or b"") <= MAX_ID_CHARS else None
            pointer = history.model_copy(update={"pointer": True})
            await self._must_send(topic, [_Message(key, b"", pointer.headers(record.trace))])

    async def _verdicts(self, verdicts: Sequence[tuple[Verdict, Headers, bool]]) -> None:
        everything, flagged = [], []
        for verdict, trace, was_flagged in verdicts:
            message = _Message(verdict.id.encode(), to_json(verdict), trace)
            everything.append(message)
            if was_flagged or verdict.decision in FLAGGED:
                flagged.append(message)
        # The verdicts go last, so whoever sees one can count on finding the rest.
        await self._must_send(self._topics.flagged_topic, flagged)
        await self._must_send(self._topics.verdicts_topic, everything)

    async def _must_send(self, topic: str, messages: Sequence[_Message]) -> None:
        if refused := await self._send(topic, messages):
            size = max(len(message.value or b"") for message in refused)
            raise SetupError(
                f"{topic} refuses a record of {size} bytes: raise its max.message.bytes to "
                "Kafka's default of 1 MB."
            )

    async def _send(self, topic: str, messages: Sequence[_Message]) -> list[_Message]:
        """Gives back those too large. Tries for as long as a fault may pass: see `Monitor`."""
        too_large = []
        while messages:
            again = []
            for message, error in await self._try(topic, messages):
                if isinstance(error, TOO_LARGE):
                    too_large.append(message)
                elif error.retriable or isinstance(error, errors.KafkaTimeoutError):
                    again.append(message)
                    log.warning(
                        "Cannot write to %s, and will try again: %s",
                        *(topic, error),
                        extra={"seldom": True},
                    )
                else:
                    raise error
            if messages := again:
                await asyncio.sleep(1)
        return too_large

    async def _try(
        self, topic: str, messages: Sequence[_Message]
    ) -> list[tuple[_Message, errors.KafkaError]]:
        """Those that failed."""
        sent, failed = [], []
        # When a batch fills, aiokafka wakes every waiting sender to let a few of them in.
        async with self._senders:
            for message in messages:
                key, value, headers, partition = message
                if key is None and value is None:
                    value = b""  # aiokafka sends no record without either
                try:
                    future = await self._producer.send(
                        topic, value, key, partition, headers=list(headers)
                    )
                except errors.KafkaError as error:
                    failed.append((message, error))
                else:
                    sent.append((message, future))
        for message, future in sent:
            try:
                await future
            except errors.KafkaError as error:
                failed.append((message, error))
        return failed
