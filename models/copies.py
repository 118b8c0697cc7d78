"""Copies of one content share the work on it."""

from collections.abc import Callable
from typing import Generic, TypeVar

_Work = TypeVar("_Work")  # a future


class Copies(Generic[_Work]):
    """For one thread. It knows the latest `remembered` contents, and those not yet forgotten."""

    def __init__(self, remembered: int | None = None) -> None:
        self._remembered = remembered
        self._work: dict[str, _Work] = {}

    def share(self, key: str, start: Callable[[], _Work]) -> tuple[_Work, bool]:
        """The work on a content, and whether an earlier copy started it."""
        if key in self._work:
            return self._work[key], True
        work = self._work[key] = start()
        if self._remembered and len(self._work) > self._remembered:
            self.forget(next(iter(self._work)))
        return work, False

    def forget(self, key: str) -> None:
        del self._work[key]
