"""How many processes share the host, each with a pipeline of its own."""

import math
import os
from dataclasses import replace
from pathlib import Path

from joblib import cpu_count

from memetag.models.budget import HEAVY_MEMORY
from memetag.models.runtime.device import Runtime

# The cores that one GIL keeps busy. `benchmarks/host_cost.py` measures what a meme asks of it.
_CORES = {"cpu": 8, "cuda": 2}
_THREADS = 8  # no process is added for fewer
_BYTES = {"cpu": 2 * 2**30, "cuda": 4 * 2**30}  # for a process, with two bundles during a swap
_CGROUPS = Path("/sys/fs/cgroup")


def share_of(runtime: Runtime, processes: int | None) -> Runtime:
    """One process's part of `runtime`. By default, there are as many as the host needs."""
    needed = min(cpu_count() / _CORES[runtime.device], runtime.threads / _THREADS)
    fitting = (_memory_limit() - HEAVY_MEMORY) // _BYTES[runtime.device]
    processes = processes or max(1, min(math.ceil(needed), fitting))
    return replace(runtime, processes=processes, threads=math.ceil(runtime.threads / processes))


def _memory_limit() -> int:
    """The machine's, or the container's by cgroups 2 or 1."""
    files = (_CGROUPS / name for name in ("memory.max", "memory/memory.limit_in_bytes"))
    limits = (file.read_text().strip() for file in files if file.exists())
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([installed, *(int(limit) for limit in limits if limit != "max")])
