"""Work from many threads, done in batches by whichever of them has its turn."""

import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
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
        self._turn = threading.Lock()

    def __call__(self, inputs: Sequence[_In]) -> list[_Out]:
        if not inputs:
            return []
        futures: list[Future[_Out]] = [Future() for _ in inputs]
        for request in zip(inputs, futures, strict=True):
            self._waiting.put(request)
        # Inputs pile up while one caller has the device; the next to get it runs them all.
        with self._turn:
            if not all(future.done() for future in futures):
                self._run_waiting()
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
