"""What a large bank costs: `python benchmarks/bank_speed.py [ENTRIES]`. Times are CPU time.

Hashes are random, but for 1,000 captions on one template. Each entry has a 12-word caption.
"""

import random
import sys
import time
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any

import numpy as np
import psutil

from memetag.models.assessment import Assessment, Pdq
from memetag.models.bank.bank import Bank
from memetag.models.bank.entry import Entry

rng = random.Random(0)
WORDS = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=2 + i % 7)) for i in range(5000)]
TEMPLATE = rng.randbytes(32).hex()


def moved(pdq: str, bits: int) -> str:
    return f"{int(pdq, 16) ^ sum(1 << bit for bit in rng.sample(range(256), bits)):064x}"


def entry(pdq: str | None = None) -> Entry:
    return Entry(
        sha256=rng.randbytes(32).hex(),
        decision="block",
        decided_at=datetime.now(UTC),
        moderator="moderator-17",
        pdq=pdq or rng.randbytes(32).hex(),
        text=" ".join(rng.choices(WORDS, k=12)),
    )


def post(like: Entry, bits: int = 0) -> tuple[str, Assessment]:
    pdq = Pdq(hash=moved(like.pdq, bits), quality=100)
    return rng.randbytes(32).hex(), Assessment(text=like.text, pdq=pdq)


def timed(title: str, step: Callable[[Any], object], items: Iterable[object]) -> list[object]:
    results, times = [], []
    for item in items:
        start = time.process_time()
        results.append(step(item))
        times.append(1000 * (time.process_time() - start))
    median, slow, worst = np.quantile(times, [0.5, 0.99, 1])
    print(f"{title:<34} median {median:7.3f} ms   99% {slow:7.3f} ms   worst {worst:7.3f} ms")
    return results


def main(size: int) -> None:
    bank, process = Bank(), psutil.Process()
    before, seconds, known = process.memory_info().rss, 0.0, []
    for start in range(0, size, 1000):
        batch = [entry(None if start else moved(TEMPLATE, 12)) for _ in range(1000)]
        records = [one.to_bytes() for one in batch]
        known.append(batch[0])
        began = time.process_time()
        for record in records:
            bank.put(Entry.from_bytes(record))
        seconds += time.process_time() - began
    timed("indexing", lambda _: bank.settle(), [None])
    megabytes = (process.memory_info().rss - before) / 2**20
    print(f"{len(bank):,} entries: {seconds:.1f} s to load, {megabytes:.0f} MB")

    def match(one: tuple[str, Assessment]) -> object:
        return bank.match(*one)

    # Just short of what has the index sorted again, which is when a search is slowest.
    timed("an addition", bank.put, [entry() for _ in range(19_000)])
    unknown = [post(entry()) for _ in range(1000)]
    assert not any(timed("a new image", match, unknown))
    timed("a repost of it", match, unknown)
    assert all(timed("a blocked image's copy, 31 bits off", match, [post(e, 31) for e in known]))
    captions = [post(entry(TEMPLATE), 12) for _ in range(200)]
    assert not any(timed("a new caption on the template", match, captions))
    timed("a removal", bank.remove, [e.key for e in known])


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
