"""The GPU's tests and figures, in one command that needs no data.

    python benchmarks/gpu.py [--device cpu] [--count N] [--memes FOLDER]

The memes are drawn, and all pass the gate. ViT-L/14 has random weights, which are as fast as real
ones. `--device cpu --count 8` checks this script without a card.
"""

import argparse
import io
import multiprocessing
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from memetag import Moderator
from memetag.models.bundles.bundle import Bundle
from memetag.models.bundles.manifest import MEME, DetectorSpec
from memetag.models.images.files import find_images
from memetag.models.runtime.device import Runtime
from memetag.models.runtime.processes import share_of
from memetag.models.settings import RuntimeSettings
from memetag.samples import draw_meme

ROOT = Path(__file__).parent.parent
WORDS = (ROOT / "trainer/fit/vocabulary.txt").read_text().split()
STOCK_COUNT = 160


def large_encoder_rate(runtime: Runtime, count: int) -> float:
    """From pixels on the host to vectors on the host."""
    import open_clip

    from memetag.models.encoders.towers import ImageTower

    tower = ImageTower(open_clip.create_model("ViT-L-14-quickgelu")).eval()
    network = tower.batched(replace(runtime, batched=True))
    pictures = list(np.random.default_rng(0).integers(0, 256, (min(count, 256), 224, 224, 3), "u1"))
    rounds = max(1, count // 256)
    start = time.perf_counter()
    with ThreadPoolExecutor(2) as pool:
        done = sum(map(len, pool.map(network, [pictures] * rounds)))
    return done / (time.perf_counter() - start)


def memetag_rate(files: list[Path], device: str, processes: int, scratch: Path) -> float:
    """With the default bundle, whose gate is set wide open."""
    bundle = Bundle.open()
    specs = bundle.manifest.model_dump()["detectors"]
    for spec in specs:
        if spec["kind"] == "gate":
            spec["scores"][MEME]["threshold"] = 0
    Bundle.of("open", [DetectorSpec(**spec) for spec in specs], bundle.files).save(scratch / "open")
    moderator = Moderator.load(scratch / "open", device=device, processes=processes)
    return rate(lambda part: (v for v in moderator.stream(part) if not v.error), files)


def stock_rate(files: list[Path], device: str) -> tuple[float, str]:
    from baselines import Baseline, clip_of, ocr_device

    return rate(Baseline("stock", clip_of(Bundle.open()), device).stream, files), ocr_device(device)


def rate(stream, files: list[Path]) -> float:
    """The first fifth of the files warms it up."""
    first = max(1, len(files) // 5)
    list(stream(files[:first]))
    start = time.perf_counter()
    return sum(1 for _ in stream(files[first:])) / (time.perf_counter() - start)


def drawn_meme(scratch: Path, seed: int) -> Path:
    rng, file = random.Random(seed), scratch / f"{seed}.jpg"
    top, bottom = (" ".join(rng.sample(WORDS, rng.randint(3, 8))) for _ in range(2))
    meme = Image.open(io.BytesIO(draw_meme(top, bottom, seed=seed)))
    meme.resize((rng.randint(400, 900), rng.randint(400, 900))).save(file, quality=85)
    return file


def apart(work, *arguments):
    """In a process of its own, so that it leaves the card empty."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--count", type=int, default=10_000, help="Images for each figure.")
    parser.add_argument("--memes", type=Path, help="A folder of memes, in place of drawn ones.")
    parser.add_argument("--processes", type=int, help="By default, as many as `scan` takes.")
    given = parser.parse_args()
    runtime = Runtime.choose(RuntimeSettings(device=given.device))
    if given.device == "cuda":
        subprocess.run(["nvidia-smi", "--list-gpus"], check=False)
        tests = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/models/runtime"]
        subprocess.run(tests, cwd=ROOT, check=True)
    share = share_of(runtime, given.processes)
    print(f"On {given.device}: {share.processes} processes of {share.threads} threads", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if given.memes:
            files = list({f.read_bytes(): f for f in find_images([given.memes])}.values())
        else:
            with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
                files = list(pool.map(partial(drawn_meme, scratch), range(given.count)))
        ours = apart(memetag_rate, files[: given.count], given.device, share.processes, scratch)
        print(f"memetag: {ours:.1f} distinct memes/s, from JPEG to verdict", flush=True)
        stock, where = apart(stock_rate, files[: min(given.count, STOCK_COUNT)], given.device)
        print(f"Stock, with its OCR on {where}: {stock:.2f} memes/s. Ratio: {ours / stock:.1f}")
    encoder = apart(large_encoder_rate, runtime, given.count)
    print(f"ViT-L/14's image encoder: {encoder:.1f} images/s")


if __name__ == "__main__":
    main()
