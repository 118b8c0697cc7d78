"""Time by stage."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    def stage(self, name: str) -> AbstractContextManager[None]:
        return self.shared(name, [self])

    @staticmethod
    @contextmanager
    def shared(name: str, watches: Sequence["Stopwatch"]) -> Iterator[None]:
        """A stage that a whole batch waits for."""
        start = time.perf_counter()
        yield
        elapsed = time.perf_counter() - start
        for watch in watches:
            watch.seconds[name] += elapsed
