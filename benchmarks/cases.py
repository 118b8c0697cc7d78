"""How many cases copies make, and whether different memes share one.

python benchmarks/cases.py workers MEME [OTHER...]   200 edits of one meme, through two workers
python benchmarks/cases.py readings DATA WORK SPLIT  the images of bank_copies.py, as if all flagged
"""

import asyncio
import hashlib
import io
import random
import sys
from collections import Counter, defaultdict
from contextlib import aclosing
from pathlib import Path

from bank_copies import assessed
from bank_images import EDITS
from bank_readings import BLOCKED, Reading, readings
from kafka_rig import Rig, plain_picture, until
from PIL import Image

from memetag.local import stack
from memetag.models.judge import Judge
from memetag.models.policy import Policy
from memetag.models.settings import CacheSettings
from memetag.stream.cases.cases import Cases
from memetag.stream.cases.findings import Finding
from memetag.stream.inference.cache import Cache, Connection
from memetag.stream.settings import RedisSettings

VARIANTS = 200


def variants(meme: Path) -> list[bytes]:
    """The ten edits in turn. Each starts from a size of its own, so that no two are alike."""
    rng, original, edits = random.Random(0), Image.open(meme).convert("RGB"), [*EDITS.values()]
    sizes = ([round(side * (1 - n / 2000)) for side in original.size] for n in range(VARIANTS))
    found = []
    for n, size in enumerate(sizes):
        buffer = io.BytesIO()
        original.resize(size, Image.Resampling.LANCZOS).save(buffer, "JPEG", quality=95 - n // 10)
        found.append(edits[n % len(edits)](Image.open(buffer), rng))
    return rng.sample(found, len(found))


def through_workers(servers: stack.Stack, meme: Path, others: list[Path]) -> None:
    with Rig(servers, partitions=2) as rig:
        workers = [rig.worker(review_threshold=0, threads=1) for _ in range(2)]  # all are flagged

        def both_judge() -> bool:
            for partition in range(2):
                rig.judge(plain_picture(), partition=partition)
            return all(worker.ready().metric("memetag_verdicts_total") for worker in workers)

        until(both_judge, 1800)
        images = [*variants(meme), *(other.read_bytes() for other in others)]
        for n, image in enumerate(images):
            rig.post(str(n), image, partition=n % 2)
        verdicts = rig.wait(*map(str, range(len(images))), seconds=3600)
    ours, theirs = (
        [v["case_id"] for v in each] for each in (verdicts[:VARIANTS], verdicts[VARIANTS:])
    )
    print(f"{VARIANTS} variants, by case: {[n for _, n in Counter(ours).most_common()]}")
    flagged = [*filter(None, theirs)]
    print(f"{len(flagged)} other flagged memes: {len(set(flagged) - set(ours))} more cases")


async def from_readings(servers: stack.Stack, all_read: list[Reading]) -> None:
    judge = Judge(model="none", policy=Policy(review={}, block={}))
    cases_of, originals, others = defaultdict(set), set(), defaultdict(list)
    async with aclosing(Connection(RedisSettings(redis_url=servers.redis.url))) as redis:
        cases = Cases(Cache(redis, 3600))
        for n, reading in enumerate(random.Random(0).sample(all_read, len(all_read))):
            sha256 = hashlib.sha256(str(n).encode()).hexdigest()
            finding = Finding.of(judge.part(sha256, None, assessed(reading)))
            case_id, _ = await cases.join(sha256, finding)
            is_copy = reading.kind in EDITS or reading.kind == BLOCKED
            cases_of[reading.meme if is_copy else n].add(case_id)
            others[reading.kind].append(reading.meme if is_copy else n)
            originals |= {reading.meme} if reading.kind in EDITS else set()
    sizes = Counter(len(cases_of[meme]) for meme in originals)
    print(f"{len(originals)} memes with ten edits each, by their cases: {sorted(sizes.items())}")
    memes_in = Counter(case_id for each in cases_of.values() for case_id in each)
    for kind in others.keys() - EDITS.keys():
        shared = sum(any(memes_in[c] > 1 for c in cases_of[meme]) for meme in others[kind])
        print(f"{kind}: {shared} of {len(others[kind])} share a case with a different meme")


if __name__ == "__main__":
    mode, first, *rest = sys.argv[1], *map(Path, sys.argv[2:])
    with stack.running(CacheSettings().cache_dir) as running:
        if mode == "workers":
            through_workers(running, first, rest)
        else:
            all_read = readings(first, str(rest[1]), rest[0] / "readings")
            asyncio.run(from_readings(running, [each for each in all_read if each.features.text]))
