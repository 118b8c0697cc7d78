"""Many callers with one item each, served in batches, and a limit on how many are let in."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Hashable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Generic, NoReturn, TypeVar

Item = TypeVar("Item")
Answer = TypeVar("Answer")
Slot = ExitStack  # from a `Limiter`; closing it gives it back


@dataclass(frozen=True)
class Request(Generic[Item, Answer]):
    item: Item
    future: asyncio.Future[Answer]
    asked_at: float

    def answer(self, answer: Answer) -> None:
        if not self.future.done():  # the caller may have been cancelled
            self.future.set_result(answer)


class Batcher(Generic[Item, Answer]):
    """A batch is ready when it has `size` items, or its first has waited for `wait` seconds."""

    def __init__(self, size: int, wait: float = 0) -> None:
        self._size = size
        self._wait = wait
        self._waiting: deque[Request[Item, Answer]] = deque()
        self._arrived = asyncio.Event()
        self._turn = asyncio.Lock()

    def ask(self, item: Item) -> asyncio.Future[Answer]:
        loop = asyncio.get_running_loop()
        request: Request[Item, Answer] = Request(item, loop.create_future(), loop.time())
        self._waiting.append(request)
        self._arrived.set()
        return request.future

    async def take(self) -> list[Request[Item, Answer]]:
        """The next batch, never empty. A cancelled call has taken nothing."""
        async with self._turn:
            while True:
                await self._until(1)
                if self._wait and len(self._waiting) < self._size:
                    with suppress(TimeoutError):
                        async with asyncio.timeout_at(self._waiting[0].asked_at + self._wait):
                            await self._until(self._size)
                taken = [
                    self._waiting.popleft() for _ in range(min(self._size, len(self._waiting)))
                ]
                if batch := [request for request in taken if not request.future.done()]:
                    return batch

    async def serve(self, work: Callable[[list[Item]], Awaitable[list[Answer]]]) -> NoReturn:
        while True:
            batch = await self.take()
            answers = await work([request.item for request in batch])
            for request, answer in zip(batch, answers, strict=True):
                request.answer(answer)

    async def _until(self, count: int) -> None:
        while len(self._waiting) < count:
            self._arrived.clear()
            await self._arrived.wait()


class Limiter:
    """Bounds both the number and the total size of the posts that hold a slot.

    Each queue is served in order of arrival, and the queues take turns.
    """

    def __init__(self, slots: int, total_bytes: int) -> None:
        self._free_slots = slots
        self._free_bytes = total_bytes
        self._freed = asyncio.Event()
        self._queues: defaultdict[Hashable, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._next = asyncio.Lock()

    async def acquire(self, size: int, queue: Hashable = None) -> Slot:
        async with self._queues[queue], self._next:
            while not self._free_slots or self._free_bytes < size:
                self._freed.clear()
                await self._freed.wait()
            self._free_slots -= 1
            self._free_bytes -= size
        slot = Slot()
        slot.callback(self._release, size)
        return slot

    def _release(self, size: int) -> None:
        self._free_slots += 1
        self._free_bytes += size
        self._freed.set()
