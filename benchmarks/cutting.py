"""What resizing and cutting out lines cost the host with OpenCV, and the least that a card would.

    python benchmarks/cutting.py MEMES [--count N]

For a card, it times only what the host would still do: one copy of the picture, and torch's calls,
here on a few pixels. The driver's time would come on top.
"""

import argparse
import random
import time
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import torch
from torch.nn import functional

from memetag.models.budget import Budget
from memetag.models.images.decoding import detection_scale, pictures, resize
from memetag.models.images.files import find_images
from memetag.models.ocr.detection import find_lines
from memetag.models.ocr.networks import OcrNetworks
from memetag.models.runtime.device import Runtime
from memetag.models.settings import RuntimeSettings

STAGING, FEW = np.zeros(2**24, np.uint8), torch.zeros(1, 4, 4, 3, dtype=torch.uint8)


def with_opencv(picture, boxes) -> None:
    height, width = picture.shape[:2]
    scale = detection_scale(width, height)
    searched = resize(picture, *(32 * max(1, round(n * scale / 32)) for n in (width, height)))
    for x in (searched, resize(picture, 224, 224), *(box.low_strip(picture) for box in boxes)):
        STAGING[: x.size] = x.ravel()


def with_a_card(picture, boxes) -> None:
    STAGING[: picture.size] = picture.ravel()
    planes = FEW.clone().permute(0, 3, 1, 2).float()
    for _ in ("detector", "encoder"):
        FEW.copy_(functional.interpolate(planes, (4, 4), mode="area").permute(0, 2, 3, 1))
    for box in boxes:
        matrix = torch.tensor([[[box.length, 0, box.x], [0, box.height, box.y]]], dtype=torch.float)
        grid = functional.affine_grid(matrix, [1, 3, 4, 4], align_corners=False)
        FEW.copy_(functional.grid_sample(planes, grid, align_corners=False).permute(0, 2, 3, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("memes", type=Path)
    parser.add_argument("--count", type=int, default=30)
    given = parser.parse_args()
    cv2.setNumThreads(1)
    detector = OcrNetworks.load(Runtime.choose(RuntimeSettings(device="cpu"))).detector
    memes = []
    for file in random.Random(0).sample(sorted(find_images([given.memes])), given.count):
        with closing(pictures(file.read_bytes())) as frames:
            picture = next(frames)
        memes.append((picture, find_lines(detector, picture, range(len(picture)), Budget())))
    for way in (with_opencv, with_a_card) * 2:
        start = time.thread_time()
        for meme in memes * 5:
            way(*meme)
        print(
            f"{way.__name__}: {200 * (time.thread_time() - start) / len(memes):.2f} CPU-ms a meme"
        )


if __name__ == "__main__":
    main()
