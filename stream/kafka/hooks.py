"""Every private hook and patch of aiokafka, which is why it is pinned."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import aiokafka.client
import aiokafka.conn
import google_crc32c
from aiokafka import AIOKafkaConsumer, TopicPartition, errors
from aiokafka.consumer import fetcher
from aiokafka.consumer.subscription_state import Assignment
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.record.default_records import _DefaultRecordBatchPy
from aiokafka.record.memory_records import MemoryRecords

_LENGTH = slice(8, 12)  # a batch opens with its offset and its length, which counts neither
_MAGIC, _CRC = 16, slice(17, 21)  # the checksum is of all that follows it

metadata_request = partial(MetadataRequest, allow_auto_topic_creation=False)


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
    aiokafka.conn.OAuthAuthenticator = _OAuthAuthenticator


class _OAuthAuthenticator(aiokafka.conn.OAuthAuthenticator):  # type: ignore[misc]
    async def step(self, payload: bytes | None) -> Any:
        # A broker accepts a token with an empty answer. aiokafka takes any answer for that.
        if payload:
            raise errors.SaslAuthenticationFailed("The broker refused the token")
        return await super().step(payload)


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

    def validate_crc(self) -> bool:
        """aiokafka's own takes ten times as long: it does not use the CPU's instruction."""
        if self._data[_MAGIC] < 2:  # written by Kafka before 0.11, with another checksum
            return bool(self._batch.validate_crc())
        found: int = google_crc32c.value(bytes(self._data[_CRC.stop :]))
        return found == int.from_bytes(self._data[_CRC])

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
