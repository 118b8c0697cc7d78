"""The GPU's tests and figures, in one command that needs no network and no data.

    python benchmarks/gpu.py [--device cpu] [--count N] [--memes FOLDER]

CLIP has random weights here, which are as fast as real ones, and every image passes the gate.
With `--device cpu`, the same batched code runs on the CPU, as a check of this script.
"""

import argparse
import io
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import open_clip
import torch
from baselines import Baseline, clip_of, ocr_device
from PIL import Image
from safetensors.torch import save_file

from memetag import Moderator
from memetag.models.bundles.bundle import Bundle
from memetag.models.bundles.manifest import MEME, DetectorSpec
from memetag.models.encoders.towers import ImageTower
from memetag.models.images.files import find_images
from memetag.models.judge import Judge
from memetag.models.pipeline import Pipeline
from memetag.models.runtime.device import Runtime
from memetag.models.runtime.gpu.batched import BatchedNetwork
from memetag.models.settings import ModelSettings, RuntimeSettings
from memetag.samples import draw_meme

ROOT = Path(__file__).parent.parent


def large_encoder_rate(runtime: Runtime, count: int) -> float:
    """From pixels on the host to vectors on the host."""
    tower = ImageTower(open_clip.create_model("ViT-L-14-quickgelu")).eval()
    network = BatchedNetwork(tower.to(runtime.device, runtime.dtype), runtime.device, 256)
    batch = list(np.random.default_rng(0).integers(0, 256, (min(count, 256), 224, 224, 3), "u1"))
    rounds = max(1, count // 256)
    network(batch)
    start = time.perf_counter()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(network, [batch] * rounds))
    return rounds * len(batch) / (time.perf_counter() - start)


def on_random_weights(scratch: Path) -> Bundle:
    """The default bundle, with its gate wide open."""
    bundle, weights = Bundle.open(), scratch / "clip.safetensors"
    architecture = clip_of(bundle).partition("/")[0]
    save_file(open_clip.create_model(architecture).state_dict(), weights)
    encoder, specs = f"{architecture}/{weights}", bundle.manifest.model_dump()["detectors"]
    for spec in specs:
        if spec["kind"] in ("gate", "memetag"):
            spec["options"]["encoder"] = encoder
        if spec["kind"] == "gate":
            spec["scores"][MEME]["threshold"] = 0
    return Bundle.of("random", [DetectorSpec(**spec) for spec in specs], bundle.files)


def drawn_memes(scratch: Path, count: int) -> list[Path]:
    words = (ROOT / "trainer/fit/vocabulary.txt").read_text().split()
    rng = random.Random(0)
    files = [scratch / f"{n}.jpg" for n in range(count)]
    for n, file in enumerate(files):
        top, bottom = (" ".join(rng.sample(words, rng.randint(3, 8))) for _ in range(2))
        meme = Image.open(io.BytesIO(draw_meme(top, bottom, seed=n)))
        meme.resize((rng.randint(400, 900), rng.randint(400, 900))).save(file, quality=85)
    return files


class TimedPipeline(Pipeline):
    seconds: Counter

    def _assess(self, job):
        outcome = super()._assess(job)
        self.seconds.update(outcome.seconds)
        return outcome


def rate(pipeline, files: list[Path], stages: dict[str, float]) -> str:
    """The first quarter of the files warms it up. A stage's share includes the wait for it."""
    first = max(1, len(files) // 4)
    list(pipeline.stream(files[:first]))
    stages.clear()
    start = time.perf_counter()
    count = sum(1 for _ in pipeline.stream(files[first:]))
    seconds = time.perf_counter() - start
    shares = ", ".join(f"{name} {t / sum(stages.values()):.0%}" for name, t in stages.items())
    return f"{count / seconds:.1f} memes/s ({shares})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--count", type=int, default=4000, help="Images for each figure.")
    parser.add_argument("--memes", type=Path, help="A folder of memes, in place of drawn ones.")
    given = parser.parse_args()
    runtime = replace(Runtime.choose(RuntimeSettings(device=given.device)), batched=True)
    tests = [sys.executable, "-m", "pytest", "-q", "tests/models/runtime/test_network.py", "-k"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    subprocess.run([*tests, given.device], cwd=ROOT, env=offline, check=True)

    print(torch.cuda.get_device_name() if given.device == "cuda" else "No card", runtime)
    print(f"ViT-L/14's image encoder: {large_encoder_rate(runtime, given.count):.1f} images/s")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        files = list(find_images([given.memes])) if given.memes else []
        files = files[: given.count] or drawn_memes(scratch, given.count)
        bundle = on_random_weights(scratch)
        pipeline = TimedPipeline(bundle, runtime, Judge.of(bundle, ModelSettings()))
        pipeline.seconds = Counter()
        print("memetag:", rate(Moderator(pipeline), files, pipeline.seconds), flush=True)
        stock = Baseline("stock", clip_of(bundle), given.device)
        name = f"Stock, with its OCR on the {ocr_device(given.device)}:"
        print(name, rate(stock, files[:200], stock.watch.seconds))


if __name__ == "__main__":
    main()
