"""Reads the images of `bank_copies.py`, and keeps each reading so that it is made only once."""

import gzip
import json
import random
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

from bank_images import EDITS, jpeg, negated, reworded
from PIL import Image

from memetag.models.bank.embedding import ENCODER
from memetag.models.encoders.clip import Clip
from memetag.models.extraction import Extraction
from memetag.models.features import Features
from memetag.models.ocr.reader import Ocr
from memetag.models.post import Content
from memetag.models.runtime.device import Runtime
from memetag.models.settings import ModelSettings

sys.path.append(str(Path(__file__).parents[1] / "recipes"))
import drawing

BLOCKED = "blocked"
# Real memes from each source; templates; and for each, captions to block and captions to post.
SIZES = {"val": (40, 89, 1, 2), "test": (40, 89, 2, 23)}


@dataclass(frozen=True)
class Reading:
    kind: str  # BLOCKED, or how it differs from the blocked meme
    meme: str
    features: Features


@cache
def models() -> tuple[Runtime, Ocr, Clip]:
    runtime = Runtime.choose(ModelSettings(threads=1))
    return runtime, Ocr.load(runtime), Clip.load(ENCODER, runtime)


def read(image: bytes, folder: Path) -> Features:
    content = Content(image=image)
    if not (file := folder / content.sha256).exists():
        runtime, ocr, clip = models()
        file.write_bytes(Extraction(content, runtime).read(ocr, [clip.picture]).to_bytes())
    return Features.from_bytes(file.read_bytes())


def real_memes(data: Path, split: str) -> Iterator[tuple[str, str, bytes]]:
    sources = defaultdict(list)
    for row in map(json.loads, (data / "memes/labelled.jsonl").read_text().splitlines()):
        if row["split"] == split:
            sources[row["source"]].append(data / "memes" / row["image"])
    for source, files in sources.items():
        for file in random.Random(0).sample(files, SIZES[split][0]):
            name = f"{source}/{file.name}"
            yield BLOCKED, name, file.read_bytes()
            for kind, edit in EDITS.items():
                image = Image.open(file).convert("RGB")
                yield kind, name, edit(image, random.Random(kind + file.name))


def drawn_memes(data: Path, split: str) -> Iterator[tuple[str, str, bytes]]:
    """Real captions on their templates. A changed caption keeps its font and its layout."""

    def draw(text: str, template: str, seed: str) -> bytes:
        rng, file = random.Random(seed), data / "captions/templates" / f"{template}.webp"
        return jpeg(drawing.meme(text, file, rng.choice(drawing.FONTS[split]), rng))

    captions = defaultdict(dict)
    with gzip.open(data / "captions/unlabelled.jsonl.gz") as rows:
        for row in map(json.loads, rows):
            if row["template"] and row["text"].isascii():
                text = row["text"].replace(" / ", " ")
                captions[row["template"]]["".join(filter(str.isalnum, text.lower()))] = text
    _, templates, blocks, others = SIZES[split]
    for template, texts in islice(captions.items(), templates):
        rng = random.Random(template + split)
        chosen = rng.sample(list(texts.values())[split == "test" :: 2], blocks + others)
        for number, text in enumerate(chosen):
            name = f"{template}-{number}"
            if number >= blocks:  # in the layout of a blocked one, which is the hardest case
                yield "another caption", name, draw(text, template, f"{template}-0")
                continue
            yield BLOCKED, name, draw(text, template, name)
            elsewhere = rng.choice([other for other in captions if other != template])
            yield "another picture", name, draw(text, elsewhere, name)
            changes = {"negated": negated(text, rng), "reworded": reworded(text, chosen[-1], rng)}
            for kind, changed in changes.items():
                if changed:
                    yield kind, name, draw(changed, template, name)


def readings(data: Path, split: str, folder: Path) -> Iterator[Reading]:
    folder.mkdir(parents=True, exist_ok=True)
    for source in (drawn_memes, real_memes):
        for kind, meme, image in source(data, split):
            yield Reading(kind, meme, read(image, folder))
