"""What a large bank costs: `python benchmarks/bank_speed.py [ENTRIES]`. Times are CPU time.

Each entry has an embedding and a caption of 12 English words, drawn by their frequency. Hashes are
random, but for 1,000 captions on one template, which begin with the same four words.
"""

import base64
import gc
import random
import sys
import time
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from itertools import accumulate
from typing import Any

import numpy as np
import psutil
import wordfreq

from memetag.models.assessment import Assessment, Pdq
from memetag.models.bank.bank import Bank
from memetag.models.bank.entry import Entry
from memetag.models.bank.packing import NAME, WIDTH

FETCH = 50  # about as many records as a worker takes in at once
rng = random.Random(0)
FREQUENCIES = wordfreq.get_frequency_dict("en", "small")
WORDS, WEIGHTS = list(FREQUENCIES), list(accumulate(FREQUENCIES.values()))
TEMPLATE = rng.randbytes(32).hex()


def moved(pdq: str, bits: int) -> str:
    return f"{int(pdq, 16) ^ sum(1 << bit for bit in rng.sample(range(256), bits)):064x}"


def entry(pdq: str | None = None) -> Entry:
    words = rng.choices(WORDS, cum_weights=WEIGHTS, k=12)
    if pdq:
        words[:4] = "one", "does", "not", "simply"
    return Entry(
        sha256=rng.randbytes(32).hex(),
        decision="block",
        decided_at=datetime.now(UTC),
        moderator="moderator-17",
        pdq=pdq or rng.randbytes(32).hex(),
        text=f"{' '.join(words[:6])}\n{' '.join(words[6:])}",
        embedding=NAME + base64.b64encode(rng.randbytes(WIDTH)).decode(),
    )


def post(like: Entry, bits: int = 0, more: str = "") -> tuple[str, Assessment]:
    pdq = Pdq(hash=moved(like.pdq, bits), quality=100)
    seen = Assessment(text=like.text + more, pdq=pdq, embedding=like.embedding)
    return rng.randbytes(32).hex(), seen


def timed(title: str, step: Callable[[Any], object], items: Iterable[object]) -> list[object]:
    gc.freeze()  # or the collector would walk the items, which a worker does not hold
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
    before, times, known = process.memory_info().rss, [], []
    bank.settle()
    gc.freeze()  # as a worker does
    for start in range(0, size, FETCH):
        batch = [entry(moved(TEMPLATE, 12) if start < 1000 else None) for _ in range(FETCH)]
        records = [one.to_bytes() for one in batch]
        if len(known) < 1000:
            known.append(batch[0])
        began = time.process_time()
        for record in records:
            bank.put(Entry.from_bytes(record))
        times.append(time.process_time() - began)
    megabytes = (process.memory_info().rss - before) / 2**20
    print(f"{len(bank):,} entries: {sum(times):.1f} s to load, {megabytes:.0f} MB")
    longest = ", ".join(f"{1000 * each:.0f}" for each in sorted(times)[-5:])
    print(f"{FETCH} additions: median {1000 * np.median(times):.0f} ms, the longest {longest} ms")

    def match(one: tuple[str, Assessment]) -> object:
        return bank.match(*one)

    timed("an addition", bank.put, [entry() for _ in range(25_000)])
    unknown = [post(entry()) for _ in range(1000)]
    assert not any(timed("a new image", match, unknown))
    timed("a repost of it", match, unknown)
    wordless = [post(entry().model_copy(update={"text": ""})) for _ in range(1000)]
    assert not any(timed("a new image with no words", match, wordless))
    assert all(timed("a blocked image's copy, 31 bits off", match, [post(e, 31) for e in known]))
    screenshots = [post(each, 128, "\nSam Porter\n2,481 likes") for each in known]
    found = timed("its screenshot", match, screenshots)
    captions = [post(entry(TEMPLATE), 12) for _ in range(200)]
    wrong = timed("a new caption on the template", match, captions)
    timed("a removal", bank.remove, [e.key for e in known])
    for title, matches in (("screenshots", found), ("new captions", wrong)):
        print(f"{sum(map(bool, matches))} of {len(matches)} {title} matched")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
