"""How fast a decision reaches back: `python benchmarks/revisions.py [POSTS]`. It fails past 60 s.

The window topic is filled as workers would fill it, with a record for each post and no two alike.
Captions are 12 English words, drawn by their frequency. Spread evenly among the posts are 200
copies of one meme, and 1% are other captions on its template, which begin with the same words.
A real worker then reads the window, and the meme is blocked and the block withdrawn.
"""

import asyncio
import base64
import json
import random
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from itertools import accumulate
from multiprocessing import get_context

import psutil
import wordfreq
from confluent_kafka import Producer
from kafka_rig import Rig, plain_picture, until
from kafka_speed import peak_bytes

from memetag.local import stack
from memetag.models.assessment import Assessment, GateResult, Pdq
from memetag.models.bank.packing import NAME, WIDTH
from memetag.models.bundles.bundle import Bundle
from memetag.models.judge import Judge
from memetag.models.post import Envelope, Source
from memetag.models.settings import CacheSettings, ModelSettings
from memetag.stream.cases import window
from memetag.stream.cases.findings import Finding, Kept, Standing
from memetag.stream.settings import KafkaSettings

COPIES, LIMIT_SECONDS = 200, 60
FREQUENCIES = wordfreq.get_frequency_dict("en", "small")
WORDS, WEIGHTS = list(FREQUENCIES), list(accumulate(FREQUENCIES.values()))
OPENING = "one does not simply"
MEME = {
    "sha256": "0" * 64,
    "text": f"{OPENING} walk through\ntheir garden after midnight on sunday",
    "pdq": random.Random(0).randbytes(32).hex(),
    "pdq_quality": 100,
    "picture_embedding": NAME + base64.b64encode(random.Random(1).randbytes(WIDTH)).decode(),
}


def found_in(n: int, posts: int, rng: random.Random, scores: dict[str, float]) -> Assessment:
    words = rng.choices(WORDS, cum_weights=WEIGHTS, k=12)
    pdq, embedding = rng.randbytes(32).hex(), NAME + base64.b64encode(rng.randbytes(WIDTH)).decode()
    if n % 100 == 1:
        words[:4], pdq, embedding = OPENING.split(), MEME["pdq"], MEME["picture_embedding"]
    text = f"{' '.join(words[:6])}\n{' '.join(words[6:])}"
    if n % (posts // COPIES) == 0:  # with another hash, as after a crop
        text, embedding = MEME["text"], MEME["picture_embedding"]
    return Assessment(
        text=text,
        is_meme=True,
        gate=GateResult(score=0.987654, distance=1.234567),
        scores=scores,
        evidence=dict.fromkeys(scores, text),
        language="en",
        pdq=Pdq(hash=pdq, quality=100),
        embedding=embedding,
    )


def fill(settings: KafkaSettings, judge: Judge, posts: int, numbers: range) -> None:
    bank_id, rng = asyncio.run(window.bank_id(settings)), random.Random(str(numbers))
    producer, now = Producer({"bootstrap.servers": settings.brokers}), datetime.now(UTC)
    scores = dict.fromkeys(judge.policy.review, 0.012345)
    for n in numbers:
        found = found_in(n, posts, rng, scores)
        source = Source(topic=settings.posts_topic, partition=0, offset=n)
        envelope = Envelope(id=str(n), posted_at=now, source=source)
        part = Finding(rng.randbytes(32).hex(), None, found, None, None, None, judge)
        first = Standing(f"{n:032x}", f"{n:032x}", now, False)
        kept = Kept(envelope, [], [part], None, (), False, now, first)
        for key, value, headers in window.messages([window.Line(kept, 0)], bank_id):
            producer.produce(settings.window, value, key, headers=headers)
        if n % 10_000 == 0:
            producer.flush()
    producer.flush()


@contextmanager
def timed(report: dict[str, float], name: str, worker: psutil.Process) -> Iterator[None]:
    started, used = time.monotonic(), sum(worker.cpu_times()[:2])
    yield
    report[f"{name}_s"] = round(time.monotonic() - started, 1)
    report[f"{name}_cpu_s"] = round(sum(worker.cpu_times()[:2]) - used, 1)


def have_verdicts(rig: Rig, ids: list[str], count: int) -> bool:
    verdicts = rig.verdicts()
    return all(len(verdicts.get(id, ())) == count for id in ids)


def main(posts: int) -> None:
    report, judge = {"posts": posts}, Judge.of(Bundle.open(), ModelSettings())
    with (
        stack.running(CacheSettings().cache_dir) as servers,
        Rig(servers) as rig,
        ThreadPoolExecutor() as threads,
    ):
        empty = rig.worker().ready()
        rig.judge(plain_picture())
        report["worker_mb_with_none"] = empty.family()[0].memory_info().rss // 10**6
        empty.process.stop()
        shares = [range(n, min(n + 25_000, posts)) for n in range(0, posts, 25_000)]
        with ProcessPoolExecutor(mp_context=get_context("spawn")) as processes:
            list(processes.map(partial(fill, KafkaSettings(**rig.settings), judge, posts), shares))

        worker = rig.worker().ready()
        process = worker.family()[0]  # the models have their own
        with peak_bytes([process], threads) as peak:
            with timed(report, "rebuild", process):
                while worker.metric("memetag_window_images") < posts:
                    time.sleep(0.5)
            copies = [str(n) for n in range(0, posts, posts // COPIES)]
            for count, decision in enumerate(("block", "withdraw"), 1):
                with timed(report, decision, process):
                    rig.feedback(**MEME, decision=decision)
                    until(partial(have_verdicts, rig, copies, count))
        report["worker_peak_mb"] = peak[0] // 10**6
        outcomes = {tuple(v["decision"] for v in rig.verdicts()[id]) for id in copies}
        assert outcomes == {("block", "allow")}, outcomes
        report["copies_revised"] = len(copies)
        report["others_revised"] = len(rig.verdicts()) - len(copies) - 1
    print(json.dumps(report, indent=2))
    sys.exit(max(report["block_s"], report["withdraw_s"]) > LIMIT_SECONDS)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
