"""Work from many threads, gathered into batches."""

import queue
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

_In = TypeVar("_In")
_Out = TypeVar("_Out")


class Batcher(Generic[_In, _Out]):
    """Runs waiting inputs of one `shape` together, whoever sent them. A lone one never waits."""

    def __init__(
        self, run: Callable[[list[_In]], list[_Out]], shape: Callable[[_In], Hashable], most: int
    ) -> None:
        self._run = run
        self._shape = shape
        self._most = most
        self._waiting: queue.SimpleQueue[tuple[Sequence[_In], Future[list[_Out]]]]
        self._waiting = queue.SimpleQueue()
        # Always the same one, since cuDNN and cuBLAS keep their plans and workspaces by thread.
        self._thread = ThreadPoolExecutor(1, "memetag-batches")

    def __call__(self, inputs: Sequence[_In]) -> list[_Out]:
        if not inputs:
            return []
        outputs: Future[list[_Out]] = Future()
        self._waiting.put((inputs, outputs))
        self._thread.submit(self._run_waiting)  # calls pile up while it is busy
        return outputs.result()

    def _run_waiting(self) -> None:
        calls = [self._waiting.get() for _ in range(self._waiting.qsize())]
        try:
            found = self._in_batches([x for inputs, _ in calls for x in inputs])
        except Exception as error:  # noqa: BLE001 (raised again in each caller)
            for _, outputs in calls:
                outputs.set_exception(error)
        else:
            for inputs, outputs in calls:
                outputs.set_result(found[: len(inputs)])
                del found[: len(inputs)]

    def _in_batches(self, inputs: list[_In]) -> list[_Out]:
        groups = defaultdict(list)
        for at, x in enumerate(inputs):
            groups[self._shape(x)].append(at)
        found: dict[int, _Out] = {}
        for group in groups.values():
            for start in range(0, len(group), self._most):
                batch = group[start : start + self._most]
                found.update(zip(batch, self._run([inputs[at] for at in batch]), strict=True))
        return [found[at] for at in range(len(inputs))]
