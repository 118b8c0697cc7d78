"""The rate and latency of other posts, while second opinions take 5 s or never come.

    python benchmarks/slow_endpoint.py [--memes N] [--reposts N]

It starts its own Kafka and Redis, and one worker for each kind of endpoint, with the default
bundle. The workers take turns, so that a change in the machine's speed meets them all. Each gets
the same drawn memes, on one partition. Posts that sought an opinion are left out of the times.
A backlog is written while its worker is paused, and a turn ends when no post waits any more, so
neither the producer nor another worker takes the cores.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psutil
from kafka_rig import Request, Rig, until
from opinion_rig import Asked, Endpoint

from memetag.local import stack
from memetag.models.settings import CacheSettings
from memetag.samples import draw_meme

ROUNDS = 3
SETTINGS = {"second_opinion_timeout": "8", "session_timeout": "120"}
WARM_UP = 100  # memes, after which the band follows these rather than the bundle's ordinary ones
SUBJECTS = ("my cat", "the boss", "this printer", "my brother", "the neighbours", "our team")
DEEDS = ("on monday", "after one coffee", "when rent is due", "at the gym", "in a long meeting")


def slowly(asked: Asked) -> None:
    time.sleep(5)
    asked.opine(0.05)


ENDPOINTS = {"none": None, "takes 5 s": slowly, "hangs": Request.hang}


class Run:
    """Times run from when the worker can first read a post to when its verdict is sent."""

    def __init__(self, rig: Rig, worker_settings: dict[str, str]) -> None:
        self.rig, self.worker = rig, rig.worker(**worker_settings)
        self.sent: dict[str, dict[str, float]] = defaultdict(dict)  # by batch and id
        self.repost_cpu_us: list[float] = []
        self._process = psutil.Process(self.worker.process.pid)
        self._total = 0

    def send(self, batch: str, images: list[bytes]) -> None:
        """Returns once each has its verdict or waits for the endpoint."""
        ids = [str(self._total + n + 1) for n in range(len(images))]
        self._total += len(images)
        with self._paused():
            for id, image in zip(ids, images, strict=True):
                self.rig.post(id, image)
            self.rig.flush()
            self.sent[batch] |= dict.fromkeys(ids, time.time())
            cpu = sum(self._process.cpu_times()[:2])
        until(lambda: self._out_of_hand() >= self._total)
        if batch.startswith("reposts"):
            self.repost_cpu_us.append(1e6 * (sum(self._process.cpu_times()[:2]) - cpu) / len(ids))

    def settle(self) -> None:
        until(lambda: sum(self.rig.committed().values()) == self._total)

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self._process.suspend()
        try:
            yield
        finally:
            self._process.resume()

    def _out_of_hand(self) -> float:
        time.sleep(0.4)  # a scrape costs the worker something
        judged = self.worker.metric("memetag_verdicts_total")
        return judged + self.worker.metric("memetag_second_opinions_waiting")

    def others(self, kind: str) -> list[tuple[int, dict[str, tuple[float, float]]]]:
        """For each batch: its size, and when each of its other posts was sent and published."""
        self.rig.wait(*map(str, range(1, self._total + 1)))
        verdicts = self.rig.verdicts()
        published = {
            m.key().decode(): m.timestamp()[1] / 1000 for m in self.rig.records("verdicts")
        }
        return [
            (
                len(sent),
                {
                    id: (at, published[id])
                    for id, at in sent.items()
                    if not verdicts[id][0]["second_opinion"]
                },
            )
            for batch, sent in self.sent.items()
            if batch.startswith(kind)
        ]

    def rate(self, kind: str) -> float:
        """Posts a second, until the last of the others is out. The median of the rounds."""
        rates = []
        for size, others in self.others(kind):
            sent, published = zip(*others.values(), strict=True)
            rates.append(size / (max(published) - min(sent)))
        return statistics.median(rates)

    def latencies(self) -> dict[str, float]:
        batches = self.others("alone")
        return {id: out - at for _, others in batches for id, (at, out) in others.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memes", type=int, default=30, help="New ones in each round's backlog.")
    parser.add_argument("--reposts", type=int, default=8000, help="In each round's backlog.")
    given = parser.parse_args()
    alone = max(2, given.memes // 5)
    each = given.memes + alone
    memes = [
        draw_meme(f"{SUBJECTS[n % 6]} {DEEDS[n % 5]}", f"for {n + 2} days now", seed=n)
        for n in range(ROUNDS * each + WARM_UP)
    ]
    with stack.running(CacheSettings().cache_dir) as servers, ExitStack() as running:
        runs = {}
        for database, (name, answer) in enumerate(ENDPOINTS.items()):
            settings = running.enter_context(Endpoint(answer)).settings if answer else {}
            rig = running.enter_context(Rig(servers, partitions=1))
            redis_url = f"{servers.redis.url}/{database}"
            runs[name] = Run(rig, SETTINGS | settings | {"redis_url": redis_url})
        for run in runs.values():
            run.worker.ready()
            run.send("warm-up", memes[-WARM_UP:])
        for run in runs.values():
            run.settle()
        for n in range(ROUNDS):
            new, single = memes[n * each :][: given.memes], memes[n * each :][given.memes : each]
            for run in [*runs.values(), *runs.values()][n : n + len(runs)]:
                run.send(f"new {n}", new)
                run.send(f"reposts {n}", [new[at % len(new)] for at in range(given.reposts)])
                for meme in single:
                    run.send(f"alone {n}", [meme])
                run.settle()
        # Latency is compared on the same memes.
        common = set.intersection(*(set(run.latencies()) for run in runs.values()))
        print("| Endpoint | Sought | New memes/s | Median latency | Reposts/s | CPU µs each |")
        for name, run in runs.items():
            sought = statistics.mean(1 - len(others) / size for size, others in run.others("new"))
            if ENDPOINTS[name] and not sought:
                raise SystemExit("No opinion was sought, so nothing was measured: raise --memes.")
            latency = statistics.median(t for id, t in run.latencies().items() if id in common)
            print(
                f"| {name} | {sought:.0%} | {run.rate('new'):.1f} | {1000 * latency:.0f} ms | "
                f"{run.rate('reposts'):.0f} | {statistics.median(run.repost_cpu_us):.0f} |"
            )


if __name__ == "__main__":
    main()
