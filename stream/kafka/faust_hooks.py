"""Every private hook of Faust, which is why it is pinned. It is slow to import: workers only."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import faust
from faust.app import base
from faust.transport.drivers import aiokafka as driver
from mode.threads import WorkerThread

_faust_log = logging.getLogger("faust")  # or its services would chatter under our name
T = TypeVar("T")


class FaustApp(faust.App):
    """Faust with no producer, no tables and no files."""

    logger = _faust_log

    class BootStrategy(base.BootStrategy):
        enable_kafka_producer = False  # `Outbox` has its own, with the consumer's credentials

    def _create_directories(self) -> None:
        """The working directory may be read-only."""

    async def _wait_for_table_recovery_completed(self) -> bool:
        return False


class FaustConsumer(driver.Consumer):
    """Becomes the app's consumer, and runs the client that `connect` makes on Faust's thread.

    An unread response holds back the next fetch from its broker for `unread_seconds`.
    """

    logger = _faust_log

    def __init__(self, app: FaustApp, connect: Callable[[], Any], unread_seconds: float) -> None:
        self.connect, self.unread_seconds = connect, unread_seconds
        super().__init__(
            app.transport,
            callback=app.topics.on_message,
            on_partitions_revoked=app._on_partitions_revoked,
            on_partitions_assigned=app._on_partitions_assigned,
            beacon=app.beacon,
            loop=app.loop,
        )
        app.consumer = self

    @property
    def member(self) -> Any:
        return self._thread._ensure_consumer()

    async def on_thread(self, work: Coroutine[Any, Any, T]) -> T:
        loop = self._thread.thread_loop
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))

    async def verify_all_partitions_active(self) -> None:
        """Faust's check reads state that we do not keep. `Monitor` does its job."""

    def _new_consumer_thread(self) -> "_Thread":
        return _Thread(self, loop=self.loop, beacon=self.beacon)


class _Daemon(WorkerThread):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.daemon = True  # stuck on a dead broker, it must not keep the process alive


class _Thread(driver.AIOKafkaConsumerThread):
    Worker = _Daemon
    logger = _faust_log
    consumer: FaustConsumer

    def _create_worker_consumer(self, transport: driver.Transport) -> Any:
        return self.consumer.connect()

    async def on_start(self) -> None:
        await super().on_start()
        self._ensure_consumer()._fetcher._prefetch_backoff = self.consumer.unread_seconds
