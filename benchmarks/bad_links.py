"""How long good posts take behind 1,500 links to hosts that misbehave.

    python benchmarks/bad_links.py [FAULT...]

It starts its own Kafka, Redis, web servers and worker, with the default bundle. All posts share
one partition. The good ones are of one cached picture, so their time is the worker's alone.
"""

import argparse
import json
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack

from kafka_rig import Request, Rig, WebServer, json_post, plain_picture

from memetag.local import stack
from memetag.local.stack import Stack
from memetag.models.settings import CacheSettings

BAD_LINKS = 1500
PICTURE = plain_picture()


def stall(request: Request) -> None:
    request.reply(200, b"part", **{"Content-Length": "100000"})
    request.hang()


def trickle(request: Request) -> None:
    request.reply(200, **{"Content-Length": "100000"})
    while True:
        request.wfile.write(b"0")
        time.sleep(0.5)


FAULTS = {  # what the bad hosts do, and how many they are
    "silent": (Request.hang, 1),
    "stalled": (stall, 1),
    "trickling": (trickle, 1),
    "ten_silent": (Request.hang, 10),
}


def answer_well(request: Request) -> None:
    busy = request.path.startswith("/busy") and request.server.paths.count(request.path) == 1
    request.reply(503) if busy else request.reply(200, PICTURE)


def seconds(rig: Rig, host: str) -> dict[str, float]:
    """For a link, a raw post, and a link that needs a retry, which is due after 1 to 2 seconds."""
    run = uuid.uuid4().hex
    posts = {
        "link": json_post(image_url=f"http://{host}/"),
        "raw": PICTURE,
        "retried_link": json_post(image_url=f"http://{host}/busy/{run}"),
    }
    started = time.monotonic()
    for kind, post in posts.items():
        rig.post(kind, post)
    rig.flush()
    return {kind: round(at - started, 2) for kind, at in rig.arrivals(len(posts)).items()}


def measure(servers: Stack, fault: Callable[[Request], None], hosts: int) -> dict[str, object]:
    with ExitStack() as running:
        good = running.enter_context(WebServer(answer_well))
        bad = [running.enter_context(WebServer(fault)).host for _ in range(hosts)]
        rig = running.enter_context(Rig(servers, partitions=1))
        rig.worker(url_hosts=",".join([good.host, *bad])).ready()
        seconds(rig, good.host)  # fills the cache
        result: dict[str, object] = {"alone": seconds(rig, good.host)}
        for n in range(BAD_LINKS):
            rig.post(str(n), json_post(image_url=f"http://{bad[n % hosts]}/{n}"))
        result["right_behind"] = seconds(rig, good.host)
        time.sleep(20)  # by when the bad links are in their retries
        result["later"] = seconds(rig, good.host)
        return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="*", help=f"Of {', '.join(FAULTS)}; by default, all.")
    names = parser.parse_args().faults or FAULTS
    with stack.running(CacheSettings().cache_dir) as servers:
        for name in names:
            print(name, json.dumps(measure(servers, *FAULTS[name])), flush=True)


if __name__ == "__main__":
    main()
