"""Tells a worker that is idle from one that is stuck, and serves /metrics, /healthz and /readyz."""

import asyncio
import logging
import time
from collections import Counter
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from typing import NoReturn

from aiohttp import web
from aiokafka import errors
from prometheus_client.aiohttp import make_aiohttp_handler

from memetag.models.errors import SetupError
from memetag.stream import metrics
from memetag.stream.kafka.clients import new_consumer
from memetag.stream.kafka.consumer import Consumer
from memetag.stream.kafka.group import remade, topic_ids
from memetag.stream.kafka.hooks import KafkaConsumer
from memetag.stream.settings import WorkerSettings

_POLL_SECONDS = 1
_ANSWER_SECONDS = 5

log = logging.getLogger(__name__)


class Monitor:
    """Progress is a commit, or the broker's word that nothing is waiting."""

    def __init__(self, settings: WorkerSettings) -> None:
        self.starting = "The models are loading"
        self._settings = settings
        self._consumer: Consumer | None = None
        self._progress_at: float | None = None  # None while the models load, however long that is
        self._reachable = True
        self._topics = set(settings.topics_in_use)
        self._missing: set[str] = set()
        self._bank_id = ""
        metrics.STALLED.set_function(self._stalled_for)
        for topic in (settings.posts_topic, settings.retries):
            metrics.LOST.labels(topic)

    async def serve(self, resources: AsyncExitStack) -> str:
        """Until `resources` closes. Returns the address."""
        host, port = self._settings.metrics_host, self._settings.metrics_port
        app = web.Application()
        app.router.add_get("/metrics", make_aiohttp_handler())
        app.router.add_get("/healthz", self._healthz)
        app.router.add_get("/readyz", self._readyz)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        resources.push_async_callback(runner.cleanup)
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            cause = (error.strerror or "").rpartition(": ")[2]
            raise SetupError(
                f"Cannot serve metrics on {host}:{port} ({cause}): choose another "
                "--metrics-port or --metrics-host."
            ) from error
        return "{}:{}".format(*runner.addresses[0])

    async def watch(self, consumer: Consumer) -> NoReturn:
        """Raises once the worker has been stuck for too long, or its bank has been replaced."""
        # Long enough to isolate a post that hangs the models, or that post would be a crash loop.
        limit = self._settings.stall_timeout + 3 * self._settings.batch_timeout
        self._consumer = consumer
        consumer.on_commit = self._progress
        self._progress()
        # Connections of their own: the worker's learns nothing new while it has no room to fetch.
        async with (
            new_consumer(self._settings) as readable,
            new_consumer(self._settings, isolation_level="read_uncommitted") as written,
        ):
            while self._stalled_for() < limit:
                self._measure_age(consumer)
                await asyncio.gather(
                    self.check_topics(readable), self._measure_lag(consumer, readable, written)
                )
                await asyncio.sleep(_POLL_SECONDS)
        raise SetupError(f"{self._stall()}. Its posts are safe in Kafka: start it again.")

    async def check_topics(self, observer: KafkaConsumer) -> None:
        """First called before the bank is read, to note which topic the worker's copy is of."""
        if (ids := await topic_ids(observer, self._topics)) is None:
            return
        missing, bank = self._topics - ids.keys(), self._settings.bank_topic
        for name in missing - self._missing:
            log.error(
                "Kafka no longer has the topic %s, or no longer lets this worker see it", name
            )
        self._missing = missing
        if bank in self._topics:
            metrics.BANK_MISSING.set(bank in missing)
            self._bank_id = self._bank_id or ids.get(bank, "")
            if remade(self._bank_id, ids.get(bank, "")):
                raise SetupError(
                    f"{bank} was deleted and made again, so this worker's copy of the bank is out "
                    "of date. Start the worker again, and import an export if decisions were lost."
                )

    def _measure_age(self, consumer: Consumer) -> None:
        now, tickets = datetime.now(UTC), consumer.ledger.unfinished()
        for topic in (self._settings.posts_topic, self._settings.retries):
            ages = [metrics.age(t.posted_at, now) for t in tickets if t.partition[0] == topic]
            metrics.OLDEST.labels(topic).set(max(filter(None, ages), default=0))

    async def _measure_lag(
        self, consumer: Consumer, readable: KafkaConsumer, written: KafkaConsumer
    ) -> None:
        """Posts behind an open transaction are lag. They cannot be read, so they are no stall."""
        ledger = consumer.ledger
        if not ledger.active:
            return
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                partitions = list(await consumer.positions())
                readable_ends = await readable.end_offsets(partitions)
                ends = await written.end_offsets(partitions)
                positions = await consumer.positions()
        except (TimeoutError, errors.KafkaError):
            if self._reachable and not ledger.closed:
                log.warning("Kafka at %s does not answer", self._settings.brokers)
                self._reachable = False
            return
        if not self._reachable:
            log.info("Kafka answers again")
            self._reachable = True
        if ledger.closed:
            return
        in_hand = Counter(ticket.partition for ticket in ledger.unfinished())
        lags = {p: max(0, end - positions[p]) + in_hand[p] for p, end in ends.items()}
        metrics.LAG.clear()  # of partitions that have moved on
        for partition, lag in lags.items():
            metrics.LAG.labels(*partition).set(lag)
        unread = any(positions[p] < end for p, end in readable_ends.items())
        if consumer.sees_posts and not (unread or in_hand or ledger.uncommitted):
            self._progress()

    def _progress(self) -> None:
        self._progress_at = time.monotonic()

    def _stalled_for(self) -> float:
        return time.monotonic() - self._progress_at if self._progress_at else 0.0

    def _stall(self) -> str:
        cause = "nothing is being committed" if self._reachable else "Kafka does not answer"
        cause = self._absence() or cause
        return f"The worker has made no progress for {self._stalled_for():.0f} s: {cause}"

    def _absence(self) -> str | None:
        return f"Kafka has no topic {', '.join(sorted(self._missing))}" if self._missing else None

    async def _healthz(self, _: web.Request) -> web.Response:
        stalled = self._stalled_for() > self._settings.stall_timeout
        return _answer(self._stall() if stalled else None)

    async def _readyz(self, _: web.Request) -> web.Response:
        if not self._consumer:
            return _answer(self.starting)
        if self._missing:
            return _answer(self._absence())
        if not self._consumer.ledger.active:
            return _answer("The worker is joining or leaving its group")
        return _answer(None if self._reachable else "Kafka does not answer")


def _answer(problem: str | None) -> web.Response:
    return web.Response(status=503 if problem else 200, text=f"{problem or 'ok'}\n")
