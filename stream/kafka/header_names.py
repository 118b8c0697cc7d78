"""Lets aiokafka read a record whose header names are not UTF-8.

Brokers accept such a record and librdkafka writes it. aiokafka raises while unpacking it, each time
that it is fetched, so one post would stop its partition for good.
"""

from collections.abc import Iterator
from typing import Any

from aiokafka.consumer import fetcher
from aiokafka.record.default_records import _DefaultRecordBatchPy
from aiokafka.record.memory_records import MemoryRecords

_LENGTH = slice(8, 12)  # a batch opens with its offset and its length, which counts neither


def tolerate() -> None:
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
