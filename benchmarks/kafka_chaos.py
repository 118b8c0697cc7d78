"""Posts go through two workers while they, Kafka and Redis are killed and frozen at random.

    python benchmarks/kafka_chaos.py [--posts 10000] [--faults 25] [--seed 0]

Every post must get a verdict, and repeats of a decision must share a `verdict_id`. All along, an
audit checks that no offset is committed before its verdict is in Kafka.
"""

import argparse
import json
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import cycle, islice

import psutil
from kafka_rig import Request, Rig, WebServer, Worker, json_post, plain_picture, until

from memetag.local import stack
from memetag.models.settings import CacheSettings
from memetag.samples import draw_meme

FAULTS = ("sigkill", "sigstop", "join", "broker", "redis")


@dataclass(frozen=True, kw_only=True)
class Report:
    posts: int
    faults: dict[str, int]
    decisions: dict[str, int]
    repeats: int
    worker_exits: int  # by themselves, which a supervisor would answer with a restart
    audits: int
    missing: int
    wrongly_errors: int
    with_two_verdict_ids: int
    committed_early: int

    @property
    def passed(self) -> bool:
        return not (
            self.missing or self.wrongly_errors or self.with_two_verdict_ids or self.committed_early
        )


class Chaos:
    def __init__(self, rig: Rig, web: WebServer, seed: int) -> None:
        self._rig = rig
        self._web = web
        self._random = random.Random(seed)
        self._memes = [draw_meme("one more", f"time number {n}", seed=n) for n in range(4)]
        self._workers: list[Worker] = []
        self._exits = self._audits = 0
        self._early: set[tuple[int, int]] = set()

    def run(self, posts: int, faults: Sequence[str]) -> Report:
        self._staff()
        for step, fault in enumerate(faults):
            until(lambda: any(w.get("/readyz")[0] == 200 for w in self._staff()), 900)
            for n in range(posts * step // len(faults), posts * (step + 1) // len(faults)):
                self._rig.post(str(n), self._post(n))
            self._rig.flush()
            self._watch(self._random.uniform(0.2, 2.5))
            waiting = posts * (step + 1) // len(faults) - sum(self._rig.committed().values())
            print(f"{step + 1}/{len(faults)}: {fault}, {waiting} uncommitted", file=sys.stderr)
            getattr(self, f"_{fault}")()
        with suppress(TimeoutError):
            until(lambda: (self._watch(0.2) == posts and self._settled()) or self._early, 300)

        verdicts = self._rig.verdicts()
        return Report(
            posts=posts,
            faults=dict(Counter(faults)),
            decisions=dict(Counter(found[-1]["decision"] for found in verdicts.values())),
            repeats=sum(len(found) - 1 for found in verdicts.values()),
            worker_exits=self._exits,
            audits=self._audits,
            missing=sum(str(n) not in verdicts for n in range(posts)),
            wrongly_errors=sum(
                any(bool(v["error"]) != _is_corrupt(int(id)) for v in found)
                for id, found in verdicts.items()
            ),
            with_two_verdict_ids=sum(
                len({(v["decision"], v["verdict_id"]) for v in found})
                != len({v["decision"] for v in found})
                for found in verdicts.values()
            ),
            committed_early=len(self._early),
        )

    def _post(self, n: int) -> bytes:
        """Cheap for the models, and of very different speeds, so that they finish out of order."""
        if _is_corrupt(n):
            return b"corrupt %d" % n
        if n % 20 == 1:
            return json_post(image_url=f"http://{self._web.host}/{n}")
        if n % 5 == 2:
            return plain_picture(n)
        meme = self._random.choice(self._memes)
        return json_post(meme) if n % 2 else meme

    def _staff(self) -> list[Worker]:
        """Keep two workers running, as an orchestrator would."""
        self._exits += sum(worker.process.status is not None for worker in self._workers)
        self._workers = [worker for worker in self._workers if worker.process.status is None]
        while len(self._workers) < 2:
            self._hire()
        return self._workers

    def _hire(self) -> None:
        self._workers.append(self._rig.worker(url_hosts=self._web.host, threads=1))

    def _watch(self, seconds: float) -> int:
        """Audit for a while. Returns how many posts are committed."""
        deadline = time.monotonic() + seconds
        while True:
            self._staff()
            committed = self._rig.committed()  # first: output that comes later excuses nothing
            retries = [dict(record.headers()) for record in self._rig.all_records("retries")]
            self._rig.all_records("verdicts")
            sources = [found[0]["source"] for found in self._rig.verdicts().values()]
            safe = {(source["partition"], source["offset"]) for source in sources}
            safe |= {
                (int(h["memetag.source.partition"]), int(h["memetag.source.offset"]))
                for h in retries
            }
            self._early |= {(p, n) for p, end in committed.items() for n in range(end)} - safe
            self._audits += 1
            if time.monotonic() > deadline:
                return sum(committed.values())
            time.sleep(0.1)

    def _settled(self) -> bool:
        retried = {record.key().decode() for record in self._rig.all_records("retries")}
        return retried <= self._rig.verdicts().keys()

    def _victim(self) -> Worker:
        """One that is at work, if any is."""
        working = [worker for worker in self._workers if worker.get("/readyz")[0] == 200]
        return self._random.choice(working or self._workers)

    def _sigkill(self) -> None:
        self._workers.remove(victim := self._victim())
        victim.process.stop(grace=0)

    def _sigstop(self) -> None:
        """For longer than its session, so it wakes with posts that have gone to another."""
        family = self._victim().family()
        _signal(family, signal.SIGSTOP)
        self._watch(self._random.uniform(7, 10))
        _signal(family, signal.SIGCONT)

    def _join(self) -> None:
        """A third worker joins, and then one is told to leave."""
        self._hire()
        until(lambda: self._watch(0) >= 0 and self._workers[-1].get("/readyz")[0] == 200, 900)
        self._workers.pop(0).process.stop()

    def _broker(self) -> None:
        self._rig.stack.kafka.process.stop(grace=self._random.choice([0, 60]))
        self._rig.stack.kafka.start()

    def _redis(self) -> None:
        self._rig.stack.redis.process.stop(grace=0)
        self._watch(self._random.uniform(0.5, 3))
        self._rig.stack.redis.start()


def _is_corrupt(n: int) -> bool:
    return n % 100 == 0


def _signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _slowly(request: Request) -> None:
    time.sleep(1.5)  # longer than the time between two commits
    request.reply(200, plain_picture())


def run(rig: Rig, posts: int, faults: Sequence[str], seed: int = 0) -> Report:
    with WebServer(_slowly) as web:
        return Chaos(rig, web, seed).run(posts, faults)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posts", type=int, default=10_000)
    parser.add_argument("--faults", type=int, default=25)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    faults = list(islice(cycle(FAULTS), arguments.faults))
    random.Random(arguments.seed).shuffle(faults)
    with stack.running(CacheSettings().cache_dir) as servers, Rig(servers, partitions=6) as rig:
        report = run(rig, arguments.posts, faults, arguments.seed)
    print(json.dumps({**asdict(report), "passed": report.passed}, indent=2))
    sys.exit(not report.passed)


if __name__ == "__main__":
    main()
