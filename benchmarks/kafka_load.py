"""A worker's memory under a backlog, and its throughput when links hang or their host is down.

    python benchmarks/kafka_load.py [NAME...]

Each measurement starts its own Kafka, Redis and worker, with the default bundle. `backlog` needs
6 GB of disk. The pictures are cheap for the models wherever the models are not the point.
"""

import argparse
import json
import random
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import kafka_speed
from kafka_rig import Request, Rig, WebServer, Worker, json_post, plain_picture, until

from memetag.local import stack
from memetag.local.process import claim_port
from memetag.local.stack import Stack
from memetag.models.settings import CacheSettings
from memetag.samples import draw_meme

Result = dict[str, Any]


def peak_mb(worker: Worker, done: Callable[[], bool]) -> int:
    """The most resident memory of the worker and its model process together, until `done`."""
    family, peak = worker.family(), 0

    def sample() -> bool:
        nonlocal peak
        worker.process.check()
        peak = max(peak, sum(process.memory_info().rss for process in family))
        return done()

    until(sample, 3600)
    return round(peak / 1e6)


def backlog(servers: Stack) -> Result:
    """1,000 distinct posts of 5 MB on 24 partitions, against the same picture without padding."""
    result, noise = {}, random.Random(0).randbytes(5_000_000)
    for name, padding in [("small_posts_mb", b""), ("large_posts_mb", noise)]:
        with Rig(servers, partitions=24) as rig:
            for n in range(1000):
                # The decoder stops at the picture's end. All else carries the whole record.
                image = plain_picture(n) + name.encode() + padding
                rig.post(str(n), json_post(image) if n % 4 == 0 else image, partition=n % 24)
                if n % 20 == 0:
                    rig.flush()
            rig.flush()
            worker = rig.worker().ready()
            result[name] = peak_mb(worker, lambda rig=rig: len(rig.verdicts()) == 1000)
            assert rig.all_records("dead_letters") == []
    return result


def steady(servers: Stack) -> Result:
    """100,000 small posts: of each 100, 10 are new, 10 are links, 1 is corrupt, 79 are reposts."""
    peaks = []
    with Rig(servers) as rig, WebServer(lambda r: r.reply(200, plain_picture())) as web:
        worker = rig.worker(url_hosts=web.host).ready()
        link, repost = json_post(image_url=f"http://{web.host}/"), plain_picture()
        for end in range(10_000, 100_001, 10_000):
            for n in range(end - 10_000, end):
                usual = plain_picture(n) if n % 10 == 1 else link if n % 10 == 2 else repost
                rig.post(str(n), usual if n % 100 else b"corrupt")
            peaks.append(peak_mb(worker, lambda end=end: len(rig.verdicts()) == end))
    return {"mb_in_each_10000": peaks}


def hanging(servers: Stack, count: int = 200, distinct: bool = True) -> Result:
    """Good links a second, without and with 5% more that hang on the same host; twice each."""
    meme = draw_meme("when the link", "never answers")
    result: Result = {"per_s": [], "with_hangs_per_s": []}

    def answer(request: Request) -> None:
        if request.path == "/hang":
            request.hang()
        else:
            request.reply(200, meme + request.path.encode())

    with WebServer(answer) as web:
        for hang in (False, True, True, False):
            with Rig(servers) as rig:
                rig.worker(url_hosts=web.host).ready()
                rig.judge(json_post(image_url=f"http://{web.host}/"))
                started = time.monotonic()
                for n in range(count):
                    if hang and n % 19 == 0:
                        rig.post("hang", json_post(image_url=f"http://{web.host}/hang"))
                    path = f"{rig.group}/{n}" if distinct else ""
                    rig.post(str(n), json_post(image_url=f"http://{web.host}/{path}"))
                rig.wait(*map(str, range(count)), seconds=1800)
                rate = round(count / (time.monotonic() - started), 1)
                result["with_hangs_per_s" if hang else "per_s"].append(rate)
    return result


def hanging_reposts(servers: Stack) -> Result:
    """The same with one cached image, where connections are the limit and the models are not."""
    return hanging(servers, 10_000, distinct=False)


def outage(servers: Stack) -> Result:
    """1,200 links arrive over two minutes in which their host refuses connections."""
    port, ids = claim_port(), [str(n) for n in range(1200)]
    with Rig(servers) as rig:
        rig.worker(url_hosts=f"127.0.0.1:{port}").ready()
        for id in ids:
            rig.post(id, json_post(image_url=f"http://127.0.0.1:{port}/{id}"))
            time.sleep(0.1)
        with WebServer(lambda request: request.reply(200, plain_picture()), port):
            back = time.monotonic()
            verdicts = rig.wait(*ids)
        return {
            "judged": sum(verdict["error"] is None for verdict in verdicts),
            "dead_letters": len(rig.all_records("dead_letters")),
            "seconds_to_catch_up": round(time.monotonic() - back),
        }


def reposts(servers: Stack) -> Result:
    """A backlog of 100 cached memes, against a bare aiokafka loop that answers each record."""
    memes = [draw_meme("seen it", f"{n} times before", seed=n) for n in range(100)]
    return asdict(kafka_speed.reposts(servers, memes))


def main() -> None:
    measurements = {
        run.__name__: run for run in (backlog, steady, hanging, hanging_reposts, outage, reposts)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"Of {', '.join(measurements)}; by default, all.")
    for name in parser.parse_args().names or measurements:
        with stack.running(CacheSettings().cache_dir) as servers:
            print(name, json.dumps(measurements[name](servers)), flush=True)


if __name__ == "__main__":
    main()
