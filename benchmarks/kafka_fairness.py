"""How long a post on an idle partition waits behind another partition's backlog.

    python benchmarks/kafka_fairness.py [--backlog 5000]

It starts its own Kafka, Redis and worker, with the default bundle, and stops before the backlog is
judged. It exits with 1 if a post waits for over 10 s.
"""

import argparse
import json
import sys
import time

from kafka_rig import Rig, plain_picture

from memetag.local import stack
from memetag.models.settings import CacheSettings
from memetag.samples import draw_meme

TARGET_SECONDS = 10
_PROBES = 3


def measure(rig: Rig, backlog: int) -> dict[str, list[float]]:
    """Seconds from posting to the verdict, for reposts and for new memes."""
    meme, known = draw_meme("one of thousands", "in the queue"), plain_picture()
    rig.worker().ready()
    rig.judge(known, partition=1)
    for n in range(backlog):
        # The decoder stops at the picture's end, so each is new to the cache at no cost to us.
        rig.post(f"backlog-{n}", meme + str(n).encode(), partition=0)
        if n % 500 == 0:
            rig.flush()
    rig.wait("backlog-0")

    def wait_for(image: bytes) -> float:
        started = time.monotonic()
        rig.judge(image, partition=1)
        return round(time.monotonic() - started, 2)

    seconds = {
        "repost_s": [wait_for(known) for _ in range(_PROBES)],
        "new_meme_s": [wait_for(draw_meme("just", "arrived", seed=n)) for n in range(_PROBES)],
    }
    if f"backlog-{backlog - 1}" in rig.verdicts():
        sys.exit("The backlog was judged before the last of the posts beside it.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backlog", type=int, default=5000)
    backlog = parser.parse_args().backlog
    with stack.running(CacheSettings().cache_dir) as servers, Rig(servers) as rig:
        seconds = measure(rig, backlog)
    print(json.dumps(seconds))
    sys.exit(max(map(max, seconds.values())) > TARGET_SECONDS)


if __name__ == "__main__":
    main()
