"""Work from many threads, gathered into batches."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

_In = TypeVar("_In")
_Out = TypeVar("_Out")


class _Call(Generic[_In, _Out]):
    def __init__(self, inputs: Sequence[_In]) -> None:
        self.inputs = inputs
        self.found: dict[int, _Out] = {}
        self.error: Exception | None = None

    def is_done(self) -> bool:
        return self.error is not None or len(self.found) == len(self.inputs)


class Batcher(Generic[_In, _Out]):
    """Runs waiting inputs of one `shape` together, whoever sent them.

    It has no thread of its own. One caller at a time runs all that is waiting, while the next calls
    pile up. So a lone call never waits, and costs no change of thread.
    """

    def __init__(
        self, run: Callable[[list[_In]], list[_Out]], shape: Callable[[_In], Hashable], most: int
    ) -> None:
        self._run = run
        self._shape = shape
        self._most = most
        self._waiting: list[_Call[_In, _Out]] = []
        self._busy = False
        self._changed = threading.Condition()

    def __call__(self, inputs: Sequence[_In]) -> list[_Out]:
        call: _Call[_In, _Out] = _Call(inputs)
        if calls := self._turn(call):
            try:
                self._run_calls(calls)
            finally:
                with self._changed:
                    # If this thread was interrupted, another takes over what it left.
                    self._waiting += [x for x in calls if x is not call and not x.is_done()]
                    self._busy = False
                    self._changed.notify_all()
        if call.error:
            raise call.error
        return [call.found[at] for at in range(len(inputs))]

    def _turn(self, call: _Call[_In, _Out]) -> list[_Call[_In, _Out]]:
        """The calls that this thread is to run, or none once another has run this one."""
        if call.is_done():
            return []
        with self._changed:
            self._waiting.append(call)
            while self._busy and not call.is_done():
                self._changed.wait()
            if call.is_done():
                return []
            calls, self._waiting, self._busy = self._waiting, [], True
            return calls

    def _run_calls(self, calls: list[_Call[_In, _Out]]) -> None:
        groups = defaultdict(list)
        for call in calls:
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
                call.error = error
            return
        for (call, at), output in answers:
            call.found[at] = output
