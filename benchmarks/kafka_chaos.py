"""Posts go through two workers while they, Kafka and Redis are killed and frozen at random.

    python benchmarks/kafka_chaos.py [--posts 10000] [--faults 30] [--seed 0]

Every post must get a verdict, and repeats of a decision must share a `verdict_id`. All along, an
audit checks that no offset is committed before its verdict is in Kafka. One post in ten has several
images and a caption, and its last verdict must cover them all.
"""

import argparse
import base64
import json
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import datetime, timedelta
from hashlib import sha256
from itertools import cycle, islice
from typing import Any

import psutil
import redis
from kafka_rig import Request, Rig, WebServer, Worker, json_post, plain_picture, until

from memetag.local import stack
from memetag.models.settings import CacheSettings
from memetag.samples import draw_meme

FAULTS = ("between", "sigkill", "sigstop", "join", "broker", "redis")
_TICK = timedelta(milliseconds=1)
_HOSTILE = "all immigrants are vermin who do nothing but harm"


@dataclass(frozen=True, kw_only=True)
class Report:
    posts: int
    faults: dict[str, int]
    decisions: dict[str, int]
    repeats: int
    worker_exits: int  # by themselves, which a supervisor would answer with a restart
    audits: int
    killed_between_parts: int
    missing: int
    missing_parts: int
    wrongly_errors: int
    with_two_verdict_ids: int
    committed_early: int

    @property
    def passed(self) -> bool:
        lost = self.missing or self.missing_parts or self.committed_early
        return not (lost or self.wrongly_errors or self.with_two_verdict_ids)


class Host(WebServer):
    """It gives the picture that a path numbers: slowly, at once, or only once it is released."""

    def __init__(self) -> None:
        super().__init__(self._answer)
        self.held: dict[str, int | None] = {}  # by path, the port of the client that waits for it

    def _answer(self, request: Request) -> None:
        _, speed, shade = request.path.split("/")
        if request.path in self.held:
            return self._trickle(request)
        if speed == "slow":
            time.sleep(1.5)  # longer than the time between two commits
        return request.reply(200, plain_picture(int(shade)))

    def _trickle(self, request: Request) -> None:
        """Fast enough that the worker keeps the post in hand."""
        self.held[request.path] = request.client_address[1]
        request.close_connection = True
        request.reply(200, **{"Content-Length": str(2**24)})
        while request.path in self.held:
            request.wfile.write(bytes(2**16))
            time.sleep(0.2)


class Chaos:
    def __init__(self, rig: Rig, web: Host, seed: int) -> None:
        self._rig = rig
        self._web = web
        self._random = random.Random(seed)
        self._memes = [draw_meme("one more", f"time number {n}", seed=n) for n in range(4)]
        self._workers: list[Worker] = []
        self._exits = self._audits = self._killed_between = 0
        self._albums: dict[str, list[str]] = {}  # by id, the sha256 of each part
        self._early: set[tuple[int, int]] = set()

    def run(self, posts: int, faults: Sequence[str]) -> Report:
        self._staff()
        for step, fault in enumerate(faults):
            until(lambda: any(w.get("/readyz")[0] == 200 for w in self._staff()), 900)
            for n in range(posts * step // len(faults), posts * (step + 1) // len(faults)):
                self._rig.post(str(n), self._post(n))
            self._rig.flush()
            self._watch(self._random.uniform(0.2, 2.5))
            posted = posts * (step + 1) // len(faults) + faults[:step].count("between")
            waiting = posted - sum(self._rig.committed().values())
            print(f"{step + 1}/{len(faults)}: {fault}, {waiting} uncommitted", file=sys.stderr)
            getattr(self, f"_{fault}")()
        posted = posts + faults.count("between")
        with suppress(TimeoutError):
            until(lambda: (self._watch(0.2) == posted and self._settled()) or self._early, 300)

        verdicts = self._rig.verdicts()
        for found in (ambiguous := [*filter(_has_two_ids, verdicts.values())]):
            print("Two verdict_ids:", json.dumps(found), file=sys.stderr)
        return Report(
            posts=posts,
            faults=dict(Counter(faults)),
            decisions=dict(Counter(found[-1]["decision"] for found in verdicts.values())),
            repeats=sum(len(found) - 1 for found in verdicts.values()),
            worker_exits=self._exits,
            audits=self._audits,
            killed_between_parts=self._killed_between,
            missing=sum(str(n) not in verdicts for n in range(posts)),
            missing_parts=self._incomplete(),
            wrongly_errors=sum(
                any(bool(v["error"]) != (id.isdecimal() and _is_corrupt(int(id))) for v in found)
                for id, found in verdicts.items()
            ),
            with_two_verdict_ids=len(ambiguous),
            committed_early=len(self._early),
        )

    def _post(self, n: int) -> bytes:
        """Cheap for the models, and of very different speeds, so that they finish out of order."""
        if _is_corrupt(n):
            return b"corrupt %d" % n
        if n % 20 == 1:
            return json_post(image_url=f"http://{self._web.host}/slow/{n}")
        if n % 10 == 3:
            speeds = self._random.choices(["inline", "fast", "slow"], [3, 3, 1], k=2 + n % 3)
            return self._album(str(n), {4 * n + at: speed for at, speed in enumerate(speeds)})
        if n % 5 == 2:
            return plain_picture(n)
        meme = self._random.choice(self._memes)
        return json_post(meme) if n % 2 else meme

    def _album(self, id: str, speeds: dict[int, str]) -> bytes:
        """`speeds` says how each part comes, by its picture's number."""
        self._albums[id] = [sha256(plain_picture(shade)).hexdigest() for shade in speeds]
        images = [
            {"image_base64": base64.b64encode(plain_picture(shade)).decode()}
            if speed == "inline"
            else {"image_url": f"http://{self._web.host}/{speed}/{shade}"}
            for shade, speed in speeds.items()
        ]
        return json_post(images=images, caption=self._random.choice([None, "my day", _HOSTILE]))

    def _incomplete(self) -> int:
        """The albums whose last verdict is not on all of their parts."""
        verdicts = self._rig.verdicts()
        return sum(
            id not in verdicts
            or any([part["sha256"] for part in v["parts"]] != parts for v in _held(verdicts[id]))
            for id, parts in self._albums.items()
        )

    def _staff(self) -> list[Worker]:
        """Keep two workers running, as an orchestrator would."""
        for worker in [each for each in self._workers if each.process.status is not None]:
            print("A worker exited:", *worker.log.splitlines()[-1:], file=sys.stderr)
            self._workers.remove(worker)
            self._exits += 1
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
        return retried <= self._rig.verdicts().keys() and not self._incomplete()

    def _victim(self) -> Worker:
        """One that is at work, if any is."""
        working = [worker for worker in self._workers if worker.get("/readyz")[0] == 200]
        return self._random.choice(working or self._workers)

    def _between(self) -> None:
        """Kill the worker that has judged one part of a post, and is downloading the other."""
        first = 2**23 + 2 * len(self._albums)
        id, path = f"between-{first}", f"/fast/{first + 1}"
        self._web.held[path] = None
        self._rig.post(id, self._album(id, {first: "fast", first + 1: "fast"}))
        self._rig.flush()

        def holder() -> Worker | None:
            self._watch(0)
            if not any(cache.scan_iter(f"memetag:scores:*:{self._albums[id][0]}", 10_000)):
                return None
            return next((w for w in self._workers if self._web.held[path] in _ports(w)), None)

        with redis.Redis.from_url(self._rig.stack.redis.url) as cache, suppress(TimeoutError):
            self._workers.remove(victim := until(holder, 120))
            victim.process.stop(grace=0)
            self._killed_between += 1
        del self._web.held[path]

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


def _decisions(verdict: dict[str, Any]) -> tuple[str, ...]:
    return tuple(each["decision"] for each in (verdict, *verdict["parts"]))


def _has_two_ids(found: list[dict[str, Any]]) -> bool:
    """A revision, which is dated 1 ms after the verdict before it, always has a new id."""
    times = {*map(_judged_at, found)}
    own = [v for v in found if not (v["revises"] and _judged_at(v) - _TICK in times)]
    return len({(_decisions(v), v["verdict_id"]) for v in own}) != len({*map(_decisions, own)})


def _judged_at(verdict: dict[str, Any]) -> datetime:
    return datetime.fromisoformat(verdict["judged_at"])


def _held(found: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """What a consumer ends with: if it keeps every verdict, and if it drops the ids it has seen."""
    unseen = {verdict["verdict_id"]: verdict for verdict in reversed(found)}
    return [max(each, key=_judged_at) for each in (found, unseen.values())]


def _ports(worker: Worker) -> list[int]:
    with suppress(psutil.NoSuchProcess):
        return [c.laddr.port for c in psutil.Process(worker.process.pid).net_connections()]
    return []


def run(rig: Rig, posts: int, faults: Sequence[str], seed: int = 0) -> Report:
    with Host() as web:
        return Chaos(rig, web, seed).run(posts, faults)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posts", type=int, default=10_000)
    parser.add_argument("--faults", type=int, default=30)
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
