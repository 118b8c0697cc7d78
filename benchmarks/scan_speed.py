"""`memetag scan` beside RapidOCR followed by fp32 open_clip, on the same images.

    python benchmarks/scan_speed.py FOLDER [--sample N] [--tuned]

memetag is timed as a whole command, with its start-up and all of its models. The baselines are
timed after loading, and stop at the embeddings.
"""

import argparse
import random
import subprocess
import sys
import time
from pathlib import Path

import open_clip
import torch
from PIL import Image
from rapidocr import RapidOCR

from memetag.models.files import find_images

STOCK = {"Global.log_level": "error"}
TUNED = STOCK | {
    "Global.use_cls": False,
    "Det.limit_type": "max",
    "Det.limit_side_len": 512,
    "Rec.rec_batch_num": 1,
    "EngineConfig.onnxruntime.enable_cpu_mem_arena": True,
}


def baseline_seconds(files: list[Path], settings: dict) -> float:
    ocr = RapidOCR(params=settings)
    clip, _, preprocess = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", "openai")
    tokenize = open_clip.get_tokenizer("ViT-B-32-quickgelu")
    clip.eval()
    start = time.perf_counter()
    for first in range(0, len(files), 32):
        batch = files[first : first + 32]
        texts = [" ".join(ocr(str(file)).txts or ()) for file in batch]
        with torch.inference_mode():
            clip.encode_image(torch.stack([preprocess(Image.open(file)) for file in batch]))
            clip.encode_text(tokenize(texts))
    return time.perf_counter() - start


def scan_seconds(files: list[Path]) -> float:
    command = [sys.executable, "-m", "memetag", "scan", "--device", "cpu", "--format", "jsonl"]
    subprocess.run([*command, files[0]], check=True, capture_output=True)  # converts the models
    start = time.perf_counter()
    verdicts = subprocess.run([*command, *files], check=True, capture_output=True).stdout
    seconds = time.perf_counter() - start
    assert verdicts.count(b"\n") == len(files)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sample", type=int, help="use this many of the images, chosen at random")
    parser.add_argument("--tuned", action="store_true", help="also time RapidOCR tuned by hand")
    arguments = parser.parse_args()
    files = list(find_images([arguments.folder]))
    files = random.Random(0).sample(files, min(len(files), arguments.sample or len(files)))

    ours = scan_seconds(files)
    print(f"{len(files)} images\nmemetag scan: {len(files) / ours:.2f} images/s", flush=True)
    for name, settings in [("stock", STOCK), ("hand-tuned", TUNED)][: 1 + arguments.tuned]:
        seconds = baseline_seconds(files, settings)
        print(f"{name}: {len(files) / seconds:.2f} images/s; scan is {seconds / ours:.2f}x as fast")


if __name__ == "__main__":
    main()
