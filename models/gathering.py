"""Work from many threads, done in batches on one."""

import queue
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

_In = TypeVar("_In")
_Out = TypeVar("_Out")


class Gatherer(Generic[_In, _Out]):
    """Runs all waiting inputs of one `kind` together, whoever sent them. A lone one never waits."""

    def __init__(
        self, run: Callable[[list[_In]], list[_Out]], kind: Callable[[_In], Hashable], most: int
    ) -> None:
        self._run = run
        self._kind = kind
        self._most = most
        self._waiting: queue.SimpleQueue[tuple[_In, Future[_Out]]] = queue.SimpleQueue()
        # Always the same one, since cuDNN and cuBLAS keep their plans and workspaces by thread.
        self._thread = ThreadPoolExecutor(1, "memetag-batches")

    def __call__(self, inputs: Sequence[_In]) -> list[_Out]:
        futures: list[Future[_Out]] = [Future() for _ in inputs]
        for request in zip(inputs, futures, strict=True):
            self._waiting.put(request)
        self._thread.submit(self._run_waiting)  # inputs pile up while it is busy
        return [future.result() for future in futures]

    def _run_waiting(self) -> None:
        groups = defaultdict(list)
        for _ in range(self._waiting.qsize()):
            request = self._waiting.get()
            groups[self._kind(request[0])].append(request)
        for group in groups.values():
            for start in range(0, len(group), self._most):
                batch = group[start : start + self._most]
                try:
                    outputs = self._run([x for x, _ in batch])
                except Exception as error:  # noqa: BLE001 (raised again in each caller)
                    for _, future in batch:
                        future.set_exception(error)
                else:
                    for (_, future), output in zip(batch, outputs, strict=True):
                        future.set_result(output)
