"""How long the models have had for their work, without the time that they waited for a core."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import psutil

_TICK_SECONDS = 1.0
_SLOWEST = 0.1  # of the wall clock's pace, so that a hang which polls ends too


async def models_time(seconds: float, on_tick: Callable[[], None]) -> None:
    """Sleep for that much of their CPU time. While they use none, they hang, and all time counts.

    It says nothing of one post unless they have that post alone in hand.
    """
    used = _cpu_seconds()
    while seconds > 0:
        await asyncio.sleep(_TICK_SECONDS)
        before, used = used, _cpu_seconds()
        pace = (used - before) / _TICK_SECONDS if used > before else 1
        seconds -= _TICK_SECONDS * min(1, max(pace, _SLOWEST))
        on_tick()


def _cpu_seconds() -> float:
    """Of all processes below this one, with those that they have waited for."""
    total = 0.0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total
