"""What memetag's fast paths cost: its OCR and 8-bit CLIP, against stock RapidOCR and fp32 CLIP.

    python benchmarks/fidelity.py DATA [SPLIT] [--count N] [--words-only]

Both feed the default bundle. Word F1 is against the data sets' own transcriptions.
Stock's readings are slow to make, so they are kept in memetag's cache folder.
"""

import argparse
import csv
import hashlib
import json
import random
import re
from collections import Counter
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
from baselines import words
from rapidocr import RapidOCR
from sklearn.metrics import roc_auc_score

from memetag import Moderator, Post
from memetag.models.extraction import Extraction
from memetag.models.ocr.reader import Ocr
from memetag.models.pipeline import Pipeline
from memetag.models.post import Content
from memetag.models.runtime.device import Runtime
from memetag.models.settings import ModelSettings
from memetag.trainer.data.datasets import read_datasets
from memetag.trainer.data.examples import Example


def transcriptions(data: Path) -> dict[str, str]:
    texts = {}
    for file in (data / "harmeme").glob("*.jsonl"):
        texts |= {r["image"]: r["text"] for r in map(json.loads, file.read_text().splitlines())}
    for file in (data / "multioff").glob("*.csv"):
        with file.open(encoding="utf-8", newline="") as lines:
            texts |= {row["image_name"]: row["sentence"] for row in csv.DictReader(lines)}
    return texts


def word_f1(read: str, truth: str) -> float:
    a, b = (Counter(re.findall(r"[a-z0-9]+", text.lower())) for text in (read, truth))
    return 2 * (a & b).total() / max(1, a.total() + b.total())


def stock_words(file: Path) -> str:
    kept = stock_readings / hashlib.sha256(file.read_bytes()).hexdigest()
    if not kept.exists():
        part = kept.with_suffix(".part")
        part.write_text(words(stock_ocr, file), encoding="utf-8")
        part.replace(kept)
    return kept.read_text(encoding="utf-8")


def our_words(file: Path) -> str:
    return Extraction(Content(image=file.read_bytes()), runtime).read(Ocr.load(runtime), ()).text


def compare_words(sets: dict[str, list[Example]]) -> None:
    truth = transcriptions(options.data)
    print("| Data | Word F1: stock, memetag | Difference, with its standard error |\n|---|---|---|")
    for source, rows in sets.items():
        stock, ours = (
            np.array([word_f1(read(row.image), truth[row.image.name]) for row in rows])
            for read in (stock_words, our_words)
        )
        gain, error = (ours - stock).mean(), (ours - stock).std() / len(rows) ** 0.5
        means = f"{stock.mean():.3f}, {ours.mean():.3f}"
        print(f"| {source} ({len(rows)}) | {means} | {gain:+.3f} ± {error:.3f} |", flush=True)


def compare_scores(sets: dict[str, list[Example]]) -> None:
    fast = Pipeline.load(settings)
    exact = Pipeline(fast.bundle, replace(fast.runtime, batched=True), fast.judge)
    print("| Data | Pipeline | AUROC of `risk` | AUROC of `harmful` |\n|---|---|---|---|")
    for source, rows in sets.items():
        stock = [Post(row.image, overlay_text=stock_words(row.image)) for row in rows]
        ours = [row.image for row in rows]
        for name, pipeline, posts in (("stock", exact, stock), ("memetag", fast, ours)):
            verdicts = Moderator(pipeline).moderate(posts)
            scores = [(verdict.risk or 0, verdict.scores.harmful or 0) for verdict in verdicts]
            labels = [row.harmful for row in rows]
            aurocs = (roc_auc_score(labels, x) for x in zip(*scores, strict=True))
            print(f"| {source} | {name} |", *(f"{x:.3f} |" for x in aurocs), flush=True)


def sample(source: str) -> list[Example]:
    rows = [row for row in read_datasets([options.data / source]) if row.split == options.split]
    random.Random(0).shuffle(rows)
    return rows[: options.count]


parser = argparse.ArgumentParser()
parser.add_argument("data", type=Path)
parser.add_argument("split", nargs="?", default="test")
parser.add_argument("--count", type=int, help="of each set's images, drawn at random")
parser.add_argument("--words-only", action="store_true")
options = parser.parse_args()

settings = ModelSettings(device="cpu")
runtime = Runtime.choose(settings)
stock_readings = runtime.cache_dir / f"stock-readings-{version('rapidocr')}"
stock_readings.mkdir(parents=True, exist_ok=True)
# These settings save CPU time, and change no reading.
engine = {"intra_op_num_threads": 1, "enable_cpu_mem_arena": True}
params = {f"EngineConfig.onnxruntime.{name}": value for name, value in engine.items()}
stock_ocr = RapidOCR(params={"Global.log_level": "error", **params})

sets = {source: sample(source) for source in ("harmeme", "multioff")}
compare_words(sets)
if not options.words_only:
    compare_scores(sets)
