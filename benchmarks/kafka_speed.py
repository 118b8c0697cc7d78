"""A fresh worker's rate, latency and memory on given images, as another Kafka client sees them.

python benchmarks/kafka_speed.py FOLDER [--mode backlog|paced|alone|reposts] [--rate N]
"""

import argparse
import asyncio
import json
import random
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from threading import Event
from typing import Any, Literal

import numpy as np
import psutil
import redis
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from kafka_rig import Rig, Worker, plain_picture
from prometheus_client.parser import text_string_to_metric_families

from memetag.local import stack
from memetag.local.stack import Stack
from memetag.models.images.files import find_images
from memetag.models.settings import CacheSettings

Image = Path | bytes
_WORKERS_OWN_STAGES = {"cache", "queue", "publish", "download"}


@dataclass(frozen=True, kw_only=True)
class Speed:
    images_per_s: float
    p50_ms: float
    p99_ms: float
    wait_ms: float  # the mean latency, less the models' own stages
    cpu_ms_per_post: float
    peak_mb: int
    stage_ms: dict[str, float]  # for each post


@dataclass(frozen=True, kw_only=True)
class Reposts:
    image_bytes: int
    worker_per_s: int
    bare_per_s: int
    worker_cpu_us: int
    bare_cpu_us: int


def measure(
    servers: Stack,
    files: Sequence[Image],
    mode: Literal["backlog", "paced", "alone"] = "backlog",
    *,
    rate: float | None = None,
    at_random: bool = False,
    **settings: Any,
) -> Speed:
    """Post each file once: all at once, `rate` a second, or each when the last is answered.

    `at_random` makes paced posts a Poisson stream. Redis is flushed.
    Latency runs from the producer's call until the verdict has been read.
    """
    if (mode == "paced") != (rate is not None):
        raise ValueError("Give a rate with the mode paced, and only then.")
    images = {str(n): _read(file) for n, file in enumerate(files)}
    evenly = np.ones(len(images))
    gaps = np.random.default_rng(0).exponential(evenly) if at_random else evenly
    with redis.Redis.from_url(servers.redis.url) as cache:
        cache.flushall()
    with Rig(servers, partitions=6) as rig, ThreadPoolExecutor() as threads:
        rig.producer = rig.new_producer(**{"linger.ms": 0})
        worker = rig.worker(**settings).ready()
        for partition in range(rig.partitions):  # so that no connection is still to be opened
            rig.judge(plain_picture(), partition=partition)
        family, sent, arrived = worker.family(), {}, {}
        stages, cpu, started = _stage_seconds(worker), _cpu_seconds(family), time.monotonic()
        with peak_bytes(family, threads) as peak:
            reading = None if mode == "alone" else threads.submit(rig.arrivals, len(images))
            for n, (id, image) in enumerate(images.items()):
                if rate:
                    time.sleep(
                        max(0, started + gaps[:n].sum() / gaps.mean() / rate - time.monotonic())
                    )
                sent[id] = time.monotonic()
                rig.post(id, image)
                if not reading:
                    arrived |= rig.arrivals(1)
            if reading:
                arrived = reading.result()
        cpu = _cpu_seconds(family) - cpu
        stage_ms = {
            stage: round(1000 * (seconds - stages.get(stage, 0)) / len(images), 2)
            for stage, seconds in _stage_seconds(worker).items()
        }
    latencies = np.array([1000 * (arrived[id] - sent[id]) for id in images])
    computing = sum(ms for stage, ms in stage_ms.items() if stage not in _WORKERS_OWN_STAGES)
    return Speed(
        images_per_s=round(len(images) / (max(arrived.values()) - started), 2),
        p50_ms=round(float(np.percentile(latencies, 50)), 1),
        p99_ms=round(float(np.percentile(latencies, 99)), 1),
        wait_ms=round(float(latencies.mean()) - computing, 1),
        cpu_ms_per_post=round(1000 * cpu / len(images), 1),
        peak_mb=round(peak[0] / 1e6),
        stage_ms=stage_ms,
    )


def reposts(
    servers: Stack, files: Sequence[Image], count: int = 20_000, **settings: Any
) -> Reposts:
    """A backlog drawn from `files`, all cached, against a bare loop that answers each record."""
    images = [_read(file) for file in files]
    with Rig(servers, partitions=6) as rig:
        first = rig.worker(**settings)
        for n, image in enumerate(images):
            rig.post(f"first-{n}", image)
        rig.wait(*(f"first-{n}" for n in range(len(images))), seconds=3600)
        first.process.stop()
        for n, image in enumerate(random.Random(0).choices(images, k=count)):
            rig.post(str(n), image)
            if n % 1000 == 0:
                rig.flush()
        rig.flush()

        worker = rig.worker(**settings).ready()
        parent = worker.family()[:1]  # the models are idle
        done, cpu = worker.metric("memetag_verdicts_total"), _cpu_seconds(parent)
        while sum(rig.committed().values()) < count + len(images):
            worker.process.check()
            time.sleep(0.25)
        cpu = (_cpu_seconds(parent) - cpu) / (count - done)
        verdicts = rig.wait(*map(str, range(count)))
        worker.process.stop()
        assert all(verdict["cached"] for verdict in verdicts)
        times = [datetime.fromisoformat(verdict["judged_at"]) for verdict in verdicts]
        bare_seconds, bare_cpu = asyncio.run(_bare_loop(rig, count))
    return Reposts(
        image_bytes=sum(map(len, images)) // len(images),
        worker_per_s=round(count / (max(times) - min(times)).total_seconds()),
        bare_per_s=round(count / bare_seconds),
        worker_cpu_us=round(1e6 * cpu),
        bare_cpu_us=round(1e6 * bare_cpu / count),
    )


async def _bare_loop(rig: Rig, count: int) -> tuple[float, float]:
    """The seconds that it took, and those of CPU time."""
    connection = {"bootstrap_servers": rig.stack.kafka.address}
    async with (
        AIOKafkaProducer(**connection, acks="all") as producer,
        AIOKafkaConsumer(rig.topics["posts"], **connection, auto_offset_reset="earliest") as posts,
    ):
        await posts.getone()  # the worker's clock also starts at its first post
        started, cpu = time.monotonic(), time.thread_time()
        for _ in range(count):
            await producer.send(rig.topics["flagged"], b"seen", (await posts.getone()).key)
        await producer.flush()
        return time.monotonic() - started, time.thread_time() - cpu


@contextmanager
def peak_bytes(family: list[psutil.Process], threads: ThreadPoolExecutor) -> Iterator[list[int]]:
    """Yields a list, whose one item is the most that the processes held together."""
    peak, done = [0], Event()

    def sample() -> None:
        while not (done.wait(0.05) and peak[0]):
            peak[0] = max(peak[0], sum(process.memory_info().rss for process in family))

    sampling = threads.submit(sample)
    try:
        yield peak
    finally:
        done.set()
    sampling.result()


def _cpu_seconds(family: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in family)


def _stage_seconds(worker: Worker) -> dict[str, float]:
    families = text_string_to_metric_families(worker.get("/metrics")[1])
    samples = (sample for family in families for sample in family.samples)
    return {s.labels["stage"]: s.value for s in samples if s.name == "memetag_stage_seconds_sum"}


def _read(file: Image) -> bytes:
    return file if isinstance(file, bytes) else file.read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help="Images, or folders of them.")
    parser.add_argument(
        "--mode", choices=["backlog", "paced", "alone", "reposts"], default="backlog"
    )
    parser.add_argument("--rate", type=float, help="Posts a second, for the mode paced.")
    given = parser.parse_args()
    files = list(find_images(given.paths))
    with stack.running(CacheSettings().cache_dir) as servers:
        if given.mode == "reposts":
            print(json.dumps(asdict(reposts(servers, files))))
        else:
            print(json.dumps(asdict(measure(servers, files, given.mode, rate=given.rate))))


if __name__ == "__main__":
    main()
