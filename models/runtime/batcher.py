"""Work from many threads, gathered into batches."""

import queue
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

_In = TypeVar("_In")
_Out = TypeVar("_Out")


class _Call(Generic[_In, _Out]):
    def __init__(self, inputs: Sequence[_In]) -> None:
        self.inputs = inputs
        self.found: dict[int, _Out] = {}
        self.done: Future[None] = Future()


class Batcher(Generic[_In, _Out]):
    """Runs waiting inputs of one `shape` together, whoever sent them. A lone one never waits."""

    def __init__(
        self, run: Callable[[list[_In]], list[_Out]], shape: Callable[[_In], Hashable], most: int
    ) -> None:
        self._run = run
        self._shape = shape
        self._most = most
        self._waiting: queue.SimpleQueue[_Call[_In, _Out]] = queue.SimpleQueue()
        self._thread = ThreadPoolExecutor(1, "memetag-batches")

    def __call__(self, inputs: Sequence[_In]) -> list[_Out]:
        if not inputs:
            return []
        call: _Call[_In, _Out] = _Call(inputs)
        self._waiting.put(call)
        self._thread.submit(self._run_waiting)  # calls pile up while it is busy
        call.done.result()
        return [call.found[at] for at in range(len(inputs))]

    def _run_waiting(self) -> None:
        groups = defaultdict(list)
        for _ in range(self._waiting.qsize()):
            call = self._waiting.get()
            for at, x in enumerate(call.inputs):
                groups[self._shape(x)].append((call, at))
        for group in groups.values():
            for start in range(0, len(group), self._most):
                self._run_batch(group[start : start + self._most])

    def _run_batch(self, batch: list[tuple[_Call[_In, _Out], int]]) -> None:
        try:
            outputs = self._run([call.inputs[at] for call, at in batch])
            answers = list(zip(batch, outputs, strict=True))
        except Exception as error:  # noqa: BLE001 (raised again in each caller)
            for call, _ in batch:
                if not call.done.done():
                    call.done.set_exception(error)
            return
        for (call, at), output in answers:
            call.found[at] = output
            if len(call.found) == len(call.inputs):
                call.done.set_result(None)
