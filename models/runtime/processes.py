"""How many processes share the host, each with a pipeline of its own."""

import math
import os
from dataclasses import replace
from pathlib import Path

from joblib import cpu_count

from memetag.models.budget import HEAVY_MEMORY
from memetag.models.runtime.device import Runtime

# The cores and the threads that a process is added for. A meme holds the GIL for a few percent of
# its time on a CPU, and for about half of the host's time beside a card.
_CORES, _THREADS = {"cpu": 8, "cuda": 1}, {"cpu": 8, "cuda": 4}
_BYTES = {"cpu": 2 * 2**30, "cuda": 4 * 2**30}  # for a process, with two bundles during a swap
_CARD_BYTES = 4 * 2**30
_CGROUPS = Path("/sys/fs/cgroup")


def share_of(runtime: Runtime, processes: int | None) -> Runtime:
    """One process's part of `runtime`. By default, there are as many as the host needs."""
    processes = processes or max(1, min(_needed(runtime), _fitting(runtime.device)))
    return replace(runtime, processes=processes, threads=math.ceil(runtime.threads / processes))


def _needed(runtime: Runtime) -> int:
    device = runtime.device
    return math.ceil(min(cpu_count() / _CORES[device], runtime.threads / _THREADS[device]))


def _fitting(device: str) -> int:
    on_the_host = (_memory_limit() - HEAVY_MEMORY) // _BYTES[device]
    return on_the_host if device == "cpu" else min(on_the_host, _card_memory() // _CARD_BYTES)


def _card_memory() -> int:
    import torch

    try:
        return int(torch.cuda.get_device_properties(0).total_memory)
    except RuntimeError:  # the card's check at start says what is wrong with it
        return 0


def _memory_limit() -> int:
    """The machine's, or the container's by cgroups 2 or 1."""
    files = (_CGROUPS / name for name in ("memory.max", "memory/memory.limit_in_bytes"))
    limits = (file.read_text().strip() for file in files if file.exists())
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([installed, *(int(limit) for limit in limits if limit != "max")])
