"""Times one pipeline on some files, in a process of its own and after its models have loaded."""

import multiprocessing
import resource
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Result:
    images_per_s: float
    peak_mb: int
    p50_ms: float | None = None
    p99_ms: float | None = None
    stage_ms: dict[str, float] = field(default_factory=dict)


def measure(name: str, files: list[Path], warm_up: list[Path], device: str, model: Path) -> Result:
    """`name` is stock, hand-tuned, scan or python."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        if name == "scan":
            return process.submit(_scan, files, warm_up, device, model).result()
        return process.submit(_in_python, name, files, warm_up, device, model).result()


def command_seconds(*arguments: object) -> float:
    command = [sys.executable, "-m", "memetag", *map(str, arguments)]
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


def _scan(files: list[Path], warm_up: list[Path], device: str, model: Path) -> Result:
    """The whole command, less the median of three on an image that costs nothing."""
    scan = ["scan", "--device", device, "--model", model, "--format", "jsonl"]
    start_up = np.median([command_seconds(*scan, warm_up[-1]) for _ in range(3)])
    seconds = command_seconds(*scan, *files) - start_up
    kilobytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return Result(images_per_s=len(files) / seconds, peak_mb=kilobytes * 1024 // 10**6)


def _in_python(
    name: str, files: list[Path], warm_up: list[Path], device: str, model: Path
) -> Result:
    """An image's latency runs from when the pipeline takes it until its result comes out."""
    from memetag import Moderator
    from memetag.models.bundles.bundle import Bundle

    stages = {}
    if name == "python":
        pipeline = Moderator.load(model, device=device)
    else:
        from baselines import Baseline, clip_of

        pipeline = Baseline(name, clip_of(Bundle.open(model)), device)
        stages = pipeline.watch.seconds
    list(pipeline.stream(warm_up))
    stages.clear()
    taken = []

    def given():
        for file in files:
            taken.append(time.perf_counter())
            yield file

    done = np.array([time.perf_counter() for _ in pipeline.stream(given())])
    p50, p99 = np.percentile(1000 * (done - taken), [50, 99])
    return Result(
        images_per_s=len(files) / (done[-1] - taken[0]),
        p50_ms=p50,
        p99_ms=p99,
        peak_mb=_own_peak_mb(),
        stage_ms={stage: 1000 * seconds / len(files) for stage, seconds in stages.items()},
    )


def _own_peak_mb() -> int:
    """Not from getrusage, which also counts what the parent held when it started this process."""
    kilobytes = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return int(kilobytes) * 1024 // 10**6
