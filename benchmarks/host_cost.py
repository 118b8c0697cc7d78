"""What the GPU path costs the host, from JPEG bytes to verdicts. It needs no card.

    python benchmarks/host_cost.py MEMES WORK [--count N] [--rounds N]

The networks that a card would run are recorded once into the folder WORK, and replayed. All else
runs as it would beside a card. Only the driver's own time is missing. Empty WORK when the models
or their inputs have changed.
"""

import argparse
import multiprocessing
import os
import random
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from memetag.models.images.files import find_images
from memetag.models.job import Job
from memetag.models.post import Content


def distinct(folder: Path, count: int) -> list[bytes]:
    files = sorted(find_images([folder]))
    images = (file.read_bytes() for file in random.Random(0).sample(files, len(files)))
    return [data for data in dict.fromkeys(images) if data.startswith(b"\xff\xd8")][:count]


def record(memes: list[bytes], file: Path) -> None:
    import replay

    from memetag import Moderator

    outputs = replay.record()
    Moderator.load(processes=1, gate_sample_rate=0).moderate(memes)
    np.savez(file, **outputs)


def measure(memes: list[bytes], file: Path, rounds: int, cores: int, processes: int) -> tuple:
    """Memes a second, CPU-ms a meme in all processes, and this process's CPU-ms by stage."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    import replay

    from memetag import Moderator
    from memetag.models.pipeline import Pipeline
    from memetag.models.processes import pipelines
    from memetag.models.processes.child import Child

    def start(start=Child.start):
        (child := start()).prepare(partial(replay.replay, file))
        return child

    def staged(*arguments):
        outcome = assess(*arguments)
        seconds.append(outcome.seconds)
        return outcome

    def cpu_seconds() -> float:
        children = psutil.Process().children()
        return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)

    def judge(rounds: int) -> int:
        # Bytes after a JPEG's end make it no copy.
        posts = (meme + b"%d" % n for n in range(rounds) for meme in memes)
        return sum(not verdict.error for verdict in moderator.stream(posts))

    replay.replay(file)
    seconds, assess = [], Pipeline._assess
    Child.start, Pipeline._assess = start, staged
    pipelines._CANARY = Job(content=Content(image=memes[0]))  # one that was recorded
    moderator = Moderator.load(processes=processes, gate_sample_rate=0)
    judge(2 * processes)
    seconds.clear()
    wall, cpu = time.perf_counter(), cpu_seconds()
    count = judge(rounds * cores)
    wall, cpu = time.perf_counter() - wall, cpu_seconds() - cpu
    stages = sum(map(Counter, seconds), Counter())
    return count / wall, 1000 * cpu / count, {k: 1000 * v / len(seconds) for k, v in stages.items()}


def apart(work, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("memes", type=Path, help="A folder of JPEGs.")
    parser.add_argument("work", type=Path)
    parser.add_argument("--count", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=12, help="Over the memes, for each core.")
    given = parser.parse_args()
    memes, file = distinct(given.memes, given.count), given.work / f"outputs-{given.count}.npz"
    if not file.exists():
        given.work.mkdir(parents=True, exist_ok=True)
        apart(record, memes, file)

    alone, total, stages = apart(measure, memes, file, given.rounds, 1, 1)
    stages["batches, judging and the rest"] = total - sum(stages.values())
    print("CPU-ms a meme:", ", ".join(f"{name} {ms:.2f}" for name, ms in stages.items()))
    print(f"One core: {total:.1f} CPU-ms a meme, {alone:.0f} memes/s", flush=True)
    for processes in (1, 2):
        rate, total, _ = apart(measure, memes, file, given.rounds, 2, processes)
        figures = f"{total:.1f} CPU-ms a meme, {rate:.0f} memes/s, {rate / alone:.2f}x one core"
        print(f"Two cores, --processes {processes}: {figures}", flush=True)


if __name__ == "__main__":
    main()
