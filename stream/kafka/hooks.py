"""Every private hook and patch of Faust and aiokafka. They are why both libraries are pinned."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import aiokafka.client
import faust
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.consumer import fetcher
from aiokafka.consumer.subscription_state import Assignment
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.record.default_records import _DefaultRecordBatchPy
from aiokafka.record.memory_records import MemoryRecords
from faust.app import base
from faust.transport.drivers import aiokafka as driver
from mode.threads import WorkerThread

_LENGTH = slice(8, 12)  # a batch opens with its offset and its length, which counts neither

metadata_request = partial(MetadataRequest, allow_auto_topic_creation=False)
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


class KafkaConsumer(AIOKafkaConsumer):  # type: ignore[misc]
    """aiokafka's consumer, with a way in to what it keeps private."""

    @property
    def current_assignment(self) -> Assignment | None:
        """A new object after each rebalance."""
        return self._subscription.subscription and self._subscription.subscription.assignment

    @property
    def rebalancing(self) -> bool:
        return bool(self._subscription.reassignment_in_progress)

    def rejoin(self) -> None:
        self._coordinator.request_rejoin()

    async def commits(self, partitions: Iterable[TopicPartition]) -> Any:
        """By partition, the group's offset with its metadata."""
        return await self._coordinator.fetch_committed_offsets(list(partitions))

    async def ask_any_broker(self, request: Any) -> Any:
        """On a connection of its own: on the usual one it would wait behind a fetch."""
        return await self._client.send(self._client.get_random_node(), request, group=__name__)


def patch_aiokafka() -> None:
    # It has no setting for this, and would have the broker create each topic that it names.
    aiokafka.client.MetadataRequest = metadata_request
    # Brokers accept a header name that is not UTF-8, and librdkafka writes one. aiokafka raises
    # each time that it fetches such a record, so one post would stop its partition for good.
    fetcher.MemoryRecords = _Batches


class _Batches:
    def __init__(self, data: bytes) -> None:
        self._batches = MemoryRecords(data)
        self._rest = memoryview(data)
        self.has_next = self._batches.has_next
        self.size_in_bytes = self._batches.size_in_bytes

    def next_batch(self) -> "_Batch":
        end = _LENGTH.stop + int.from_bytes(self._rest[_LENGTH])
        data, self._rest = self._rest[:end], self._rest[end:]
        return _Batch(self._batches.next_batch(), data)


class _Batch:
    def __init__(self, batch: Any, data: memoryview) -> None:
        self._batch = batch
        self._data = data

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batch, name)

    def __next__(self) -> Any:
        return next(self._batch)

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self._batch
        except UnicodeDecodeError:
            # From the top, in plain Python: the fetcher drops offsets that it has already seen.
            again = iter(_DefaultRecordBatchPy(self._data))
            again._buffer = _Forgiving(again._buffer)
            yield from again


class _Forgiving(bytearray):
    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return _Forgiving(item) if isinstance(index, slice) else item

    def decode(self, encoding: str = "utf-8", errors: str = "backslashreplace") -> str:
        return super().decode(encoding, errors)
