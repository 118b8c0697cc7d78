"""What the heaviest legal posts cost, and whether they hold up ordinary memes in a worker.

python benchmarks/heavy_posts.py [--only worst|kafka] [--keep FOLDER]

It exits with 1 if a bound is passed. CPU-seconds hold on a busy machine, and latencies do not.
"""

import argparse
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread

import psutil
from heavy_images import WORST
from kafka_rig import Rig

import memetag
from memetag.local import stack as local
from memetag.models.settings import CacheSettings
from memetag.samples import draw_meme

MOST_CPU_SECONDS, MOST_WAIT_SECONDS, MOST_BYTES = 20, 20, 3e9
WEBP, GIF = "transparent WebP, 119 MP", "GIF, still page with a counter"


def build(name: str, file: Path) -> None:
    file.write_bytes(pickle.dumps(WORST[name]()))


def post(name: str, folder: Path) -> tuple[bytes, str | None]:
    file = folder / name
    if not file.exists():
        with ProcessPoolExecutor(1) as other:  # so that its memory is not measured
            other.submit(build, name, file).result()
    return pickle.loads(file.read_bytes())


@contextmanager
def peak_memory(processes: list[psutil.Process]) -> Iterator[Callable[[], int]]:
    sizes, done = [0], Event()

    def sample() -> None:
        while not done.wait(0.01):
            sizes.append(sum(process.memory_info().rss for process in processes))

    sampler = Thread(target=sample)
    sampler.start()
    try:
        yield lambda: max(sizes)
    finally:
        done.set()
        sampler.join()


def worst(folder: Path) -> bool:
    posts = {name: post(name, folder) for name in WORST}
    moderator, within = memetag.Moderator.load(device="cpu"), True
    moderator.moderate([draw_meme("warming up")])
    print(
        "| Post | kB | CPU-seconds | Peak MB | Decision | Unexamined |\n|---|---|---|---|---|---|"
    )
    for name, (image, overlay_text) in posts.items():
        with peak_memory([psutil.Process()]) as peak:
            start = time.process_time()
            [verdict] = moderator.moderate([memetag.Post(image, overlay_text=overlay_text)])
            seconds = time.process_time() - start
        print(
            f"| {name} | {len(image) / 1e3:,.0f} | {seconds:.1f} | {peak() / 1e6:,.0f} "
            f"| {verdict.error or verdict.decision} | {', '.join(verdict.unexamined)} |",
            flush=True,
        )
        within &= seconds <= MOST_CPU_SECONDS and peak() < MOST_BYTES and not verdict.error
    return within


def kafka(folder: Path) -> bool:
    # A different tail on each, so that none is answered as a copy.
    heavy = {
        f"heavy-{n}": post(name, folder)[0] + bytes(n)
        for n, name in enumerate([GIF] * 2 + [WEBP] * 8)
    }
    memes = {f"meme-{n}": draw_meme(f"meme number {n}", "is ordinary", seed=n) for n in range(20)}
    with local.running(CacheSettings().cache_dir) as stack, Rig(stack, partitions=1) as rig:
        worker = rig.worker(device="cpu").ready()
        rig.judge(draw_meme("warming up"))
        with peak_memory(worker.family()) as peak:
            start = time.monotonic()
            for id, image in (heavy | memes).items():
                rig.post(id, image)
            rig.wait(*memes)
            waited = time.monotonic() - start
            verdicts = rig.wait(*heavy)
            finished = time.monotonic() - start
        restarts = worker.metric("memetag_model_restarts_total")
    errors = [verdict["error"]["code"] for verdict in verdicts if verdict["error"]]
    print(f"The last of {len(memes)} memes behind 2 GIFs and 8 WebPs: {waited:.1f} s")
    print(f"The last heavy post: {finished:.1f} s; errors: {errors}; restarts: {restarts:g}")
    print(f"The worker's processes together, at their peak: {peak() / 1e6:,.0f} MB", flush=True)
    return waited <= MOST_WAIT_SECONDS and peak() < MOST_BYTES and not errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["worst", "kafka"])
    parser.add_argument("--keep", type=Path, help="A folder that keeps the posts for the next run.")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        parts = [part for part in (kafka, worst) if arguments.only in (None, part.__name__)]
        results = [part(folder) for part in parts]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
