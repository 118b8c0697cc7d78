"""Loading on first use, when many threads may be the first."""

import threading
from collections.abc import Callable, Hashable
from functools import cache
from typing import TypeVar

_Loaded = TypeVar("_Loaded")


def once(load: Callable[..., _Loaded]) -> Callable[..., _Loaded]:
    """Like `functools.cache`, under which each thread that asks at the start loads its own copy."""
    cached, lock = cache(load), threading.Lock()

    def call(*arguments: Hashable) -> _Loaded:
        with lock:
            return cached(*arguments)

    return call
