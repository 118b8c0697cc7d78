"""Makes the bank's projection: `python benchmarks/bank_projection.py DATA WORK`.

CLIP reads a caption, so its vectors for two pictures with one caption are as close as those of a
meme and its screenshot. Linear discriminant analysis finds the directions that stay when a picture
gets another caption or an edit. It sees training images only, and none of the templates.
"""

import gzip
import json
import random
import sys
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path

import numpy as np
from bank_images import EDITS, jpeg
from bank_readings import drawing, models
from PIL import Image
from safetensors.numpy import save_file
from scipy.linalg import eigh

from memetag.models.bank.embedding import PROJECTION
from memetag.models.bank.packing import WIDTH
from memetag.models.budget import Budget
from memetag.models.images.decoding import without_border

PHOTOS, MEMES = 1100, 700
SHRINKAGE = 0.01
WEIGHTS = dict.fromkeys(EDITS, 1) | {"screenshot": 5, "border": 3, "mirrored": 2}


def views(data: Path) -> Iterator[tuple[int, bytes]]:
    """Each photo under three captions, and each real meme twice. All but the first are edited."""
    rng = random.Random(0)
    rows = map(json.loads, (data / "gate/train.jsonl").read_text().splitlines())
    files = [(row["source"], row["meme"], data / "gate" / row["image"]) for row in rows]
    photos = [file for source, _, file in files if source in ("photos", "video_frames", "posters")]
    memes = [file for _, meme, file in files if meme]
    with gzip.open(data / "captions/labelled.jsonl.gz") as lines:
        texts = [row["text"] for row in map(json.loads, lines) if row["split"] == "train"]

    def edited(image: Image.Image) -> bytes:
        (kind,) = rng.choices(list(WEIGHTS), list(WEIGHTS.values()))
        return EDITS[kind](image, rng)

    for number, file in enumerate(rng.choices(photos, k=PHOTOS)):
        for finish in (jpeg, edited, edited):
            text, font = rng.choice(texts).replace(" / ", " "), rng.choice(drawing.SEEN_FONTS)
            yield number, finish(drawing.meme(text[:120], file, font, rng))
    for number, file in enumerate(rng.sample(memes, MEMES), PHOTOS):
        for finish in (jpeg, edited):
            yield number, finish(Image.open(file).convert("RGB"))


def encoded(data: Path, file: Path) -> tuple[np.ndarray, np.ndarray]:
    if not file.exists():
        encode, numbers, vectors = models()[2].picture, [], []
        for number, image in views(data):
            picture = without_border(np.asarray(Image.open(BytesIO(image))))
            numbers.append(number)
            vectors.append(encode(picture, Budget())[0])
        np.savez(file, numbers=numbers, vectors=vectors)
    stored = np.load(file)
    return stored["numbers"], stored["vectors"].astype(np.float64)


def fit(numbers: np.ndarray, vectors: np.ndarray) -> dict[str, np.ndarray]:
    mean, width = vectors.mean(axis=0), vectors.shape[1]
    centres = np.stack([vectors[numbers == each].mean(axis=0) for each in range(numbers.max() + 1)])
    within, between = (
        np.cov(vectors - centres[numbers], rowvar=False),
        np.cov(centres, rowvar=False),
    )
    within = (1 - SHRINKAGE) * within + SHRINKAGE * np.trace(within) / width * np.eye(width)
    _, directions = eigh(between, within, subset_by_index=(width - WIDTH, width - 1))
    return {"mean": mean.astype(np.float16), "directions": directions.astype(np.float16, "C")}


if __name__ == "__main__":
    data, work = map(Path, sys.argv[1:])
    work.mkdir(parents=True, exist_ok=True)
    save_file(fit(*encoded(data, work / "views.npz")), PROJECTION)
