"""memetag through Kafka, `scan` and Python, beside the stock and hand-tuned pipelines.

    python benchmarks/speed.py DATA [--count N] [--only PART...] [--device cuda]

It prints Markdown. The parts are the workloads, `worker` and `commands`.
"""

import argparse
import tempfile
from pathlib import Path

import contenders
import kafka_speed
from PIL import Image
from workloads import NAMES, Workloads

from memetag.local import stack
from memetag.models.bundles.bundle import DEFAULT
from memetag.models.settings import CacheSettings
from memetag.samples import draw_meme


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def side_by_side(name, files, warm_up, servers, device) -> None:
    results = {
        pipeline: contenders.measure(pipeline, files, warm_up, device, DEFAULT)
        for pipeline in ("stock", "hand-tuned", "scan", "python")
    }
    results["kafka"] = kafka_speed.measure(servers, files, device=device)
    for pipeline, result in results.items():
        rate = result.images_per_s
        row(
            f"{name} ({len(files)})",
            pipeline,
            f"{rate:.2f}",
            *(f"{rate / results[base].images_per_s:.1f}" for base in ("stock", "hand-tuned")),
            *(f"{ms:,.0f}" if ms else "" for ms in (result.p50_ms, result.p99_ms)),
            f"{result.peak_mb:,}",
            ", ".join(f"{stage} {ms:.0f}" for stage, ms in result.stage_ms.items() if ms >= 0.5),
        )


def worker(memes, servers, device) -> None:
    peak = kafka_speed.measure(servers, memes[: len(memes) // 3], device=device).images_per_s
    alone = kafka_speed.measure(servers, memes[: len(memes) // 5], "alone", device=device)
    print(f"\nA lone post waits {alone.wait_ms} ms beyond its compute time.")
    for at_random in (False, True):
        pace = {"rate": peak / 2, "at_random": at_random}
        paced = kafka_speed.measure(servers, memes, "paced", **pace, device=device)
        print(f"At half of peak, {pace}: p50 {paced.p50_ms} ms, p99 {paced.p99_ms} ms.")
    print(kafka_speed.reposts(servers, memes[:20], 10_000, device=device), flush=True)


def commands(meme: Path, scratch: Path, count: int, device: str) -> None:
    for arguments in (["--help"], ["scan", meme, "--device", device]):
        seconds = sorted(contenders.command_seconds(*arguments) for _ in range(5))[2]
        print(f"memetag {arguments[0]}: {seconds:.2f} s, the median of 5")
    faces = [scratch / f"face-{n}.jpg" for n in range(10 * count + 1)]
    for n, face in enumerate(faces):
        face.write_bytes(draw_meme("when it" if n % 10 == 0 else "", seed=n))
    for files in (faces[:count], faces[:-1]):
        result = contenders.measure("scan", files, faces[-1:], device, DEFAULT)
        seconds = len(files) / result.images_per_s
        print(f"scan of {len(files)} drawn images: {seconds:.1f} s, {result.peak_mb} MB")


def main() -> None:
    from baselines import ocr_device  # not above, where each contender's process would load it

    parts = [*NAMES, "worker", "commands"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder that holds gate/ and multioff/.")
    parser.add_argument("--count", type=int, default=150, help="The number of memes.")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    given = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        stack.running(CacheSettings().cache_dir) as servers,
    ):
        scratch = Path(folder)
        workloads = Workloads(given.data, scratch)
        warm_up = [scratch / "meme.jpg", scratch / "blank.png"]
        warm_up[0].write_bytes(draw_meme("warming up"))
        Image.new("RGB", (32, 32)).save(warm_up[1])
        print(f"The baselines' OCR runs on the {ocr_device(given.device)}.")
        print(
            "Through Kafka all posts come at once, so a latency is mostly the wait in the topic.\n"
        )
        titles = "Workload,Pipeline,Images/s,× stock,× hand-tuned,p50 ms,p99 ms,Peak MB,ms by stage"
        row(*titles.split(","))
        row(*["---"] * 9)
        for name in (name for name in NAMES if name in given.only):
            side_by_side(name, workloads.files(name, given.count), warm_up, servers, given.device)
        memes = workloads.files("memes", given.count)
        if "worker" in given.only:
            worker(memes, servers, given.device)
        if "commands" in given.only:
            commands(memes[0], scratch, given.count, given.device)


if __name__ == "__main__":
    main()
