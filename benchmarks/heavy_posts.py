"""What the heaviest legal posts cost, and whether they hold up ordinary memes in a worker.

python benchmarks/heavy_posts.py [--only worst|kafka|album] [--keep FOLDER]

It exits with 1 if a bound is passed. CPU-seconds hold on a busy machine, and latencies do not.
"""

import argparse
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread

import psutil
from heavy_images import WORST
from kafka_rig import Rig, WebServer, json_post, until

import memetag
from memetag.local import stack as local
from memetag.models.post import MAX_IMAGE_BYTES, MAX_PARTS
from memetag.models.settings import CacheSettings
from memetag.samples import draw_meme

MOST_CPU_SECONDS, MOST_WAIT_SECONDS, MOST_BYTES = 20, 20, 3e9
WEBP, GIF = "transparent WebP, 119 MP", "GIF, still page with a counter"
CLIPS = ["MP4, 3 frames of 8K", "MP4, a new page in each frame"]


def build(name: str, file: Path) -> None:
    file.write_bytes(pickle.dumps(WORST[name]()))


def post(name: str, folder: Path) -> tuple[bytes, str | None]:
    file = folder / name
    if not file.exists():
        with ProcessPoolExecutor(1) as other:  # so that its memory is not measured
            other.submit(build, name, file).result()
    return pickle.loads(file.read_bytes())


def cpu_seconds() -> float:
    return sum(os.times()[:4])  # with the children that have ended, such as a clip's decoder


def family(parent: psutil.Process) -> list[psutil.Process]:
    return [parent, *parent.children(recursive=True)]


def family_seconds(parent: psutil.Process) -> float:
    """For an idle worker. A child that has ended counts towards its parent."""
    return sum(sum(process.cpu_times()[:4]) for process in family(parent))


@contextmanager
def peak_memory(parent: psutil.Process) -> Iterator[Callable[[], int]]:
    """Of the process and all its descendants together, which come and go."""
    sizes, done = [0], Event()

    def resident(process: psutil.Process) -> int:
        with suppress(psutil.NoSuchProcess):
            return process.memory_info().rss
        return 0

    def sample() -> None:
        while not done.is_set():
            processes = family(parent)  # which costs too much to ask for each sample
            for _ in range(10):
                done.wait(0.01)
                sizes.append(sum(map(resident, processes)))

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
        with peak_memory(psutil.Process()) as peak:
            start = cpu_seconds()
            [verdict] = moderator.moderate([memetag.Post(image, overlay_text=overlay_text)])
            seconds = cpu_seconds() - start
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
    return ahead_of_memes("2 GIFs and 8 WebPs", heavy)


def album(folder: Path) -> bool:
    """Its links are to files of nearly the largest size, so they also compete for memory."""
    images = [post(name, folder)[0] for name in [GIF] * 4 + CLIPS * 2 + [WEBP] * 12]

    def file(n: int) -> bytes:
        return images[n].ljust(MAX_IMAGE_BYTES - n, b"\0")

    with WebServer(lambda request: request.reply(200, file(int(request.path[1:])))) as host:
        links = [{"image_url": f"http://{host.host}/{n}"} for n in range(MAX_PARTS)]
        heavy = {"album": json_post(images=links)}
        return ahead_of_memes(
            "one post of 4 GIFs, 4 clips and 12 WebPs", heavy, url_hosts=host.host
        )


def ahead_of_memes(what: str, heavy: dict[str, bytes], **settings: str) -> bool:
    memes = {f"meme-{n}": draw_meme(f"meme number {n}", "is ordinary", seed=n) for n in range(20)}
    with local.running(CacheSettings().cache_dir) as stack, Rig(stack, partitions=1) as rig:
        worker = rig.worker(device="cpu", **settings).ready()
        rig.judge(draw_meme("warming up"))
        parent = psutil.Process(worker.process.pid)
        cpu = -family_seconds(parent)
        with peak_memory(parent) as peak:
            posted = time.monotonic()
            for id, value in heavy.items():
                rig.post(id, value)
            time.sleep(2)  # until their links have come
            start = time.monotonic()
            for id, value in memes.items():
                rig.post(id, value)
            rig.wait(*memes)
            waited = time.monotonic() - start
            until(lambda: not worker.metric("memetag_consumer_lag"), 3600)  # retries too
            rig.all_records("verdicts")
            parts = [part for verdict in rig.wait(*heavy) for part in verdict["parts"]]
            finished = time.monotonic() - posted
        cpu += family_seconds(parent)
        restarts = worker.metric("memetag_model_restarts_total")
    errors = [part["error"]["code"] for part in parts if part["error"]]
    print(f"The last of {len(memes)} memes behind {what}: {waited:.1f} s")
    print(f"The last heavy post: {finished:.1f} s; errors: {errors}; restarts: {restarts:g}")
    print(f"CPU-seconds for each heavy image: {cpu / len(parts):.1f}")
    print(f"The worker's processes together, at their peak: {peak() / 1e6:,.0f} MB", flush=True)
    in_time = waited <= MOST_WAIT_SECONDS and cpu / len(parts) <= MOST_CPU_SECONDS
    return in_time and peak() < MOST_BYTES and not errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["worst", "kafka", "album"])
    parser.add_argument("--keep", type=Path, help="A folder that keeps the posts for the next run.")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        parts = [part for part in (kafka, album, worst) if arguments.only in (None, part.__name__)]
        results = [part(folder) for part in parts]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
