"""What memetag's fast paths cost: its OCR and 8-bit CLIP, against stock RapidOCR and fp32 CLIP.

    python benchmarks/fidelity.py DATA [SPLIT]

Both feed the default bundle. Word F1 is against the data sets' own transcriptions.
"""

import csv
import json
import re
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
from baselines import rapid_ocr, words
from sklearn.metrics import roc_auc_score

from memetag import Moderator, Post
from memetag.models.pipeline import Pipeline
from memetag.models.settings import ModelSettings
from memetag.trainer.data.datasets import read_datasets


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


data, split = Path(sys.argv[1]), sys.argv[2] if sys.argv[2:] else "test"
truth = transcriptions(data)
fast = Pipeline.load(ModelSettings(device="cpu"))
exact = Pipeline(fast.bundle, replace(fast.runtime, batched=True), fast.judge)
ocr = rapid_ocr("stock")

print("| Data | Pipeline | Word F1 | AUROC of `risk` | AUROC of `harmful` |\n|---|---|---|---|---|")
for source in ("harmeme", "multioff"):
    rows = [row for row in read_datasets([data / source]) if row.split == split]
    texts = [words(ocr, row.image) for row in rows]
    stock = (Post(row.image, overlay_text=text) for row, text in zip(rows, texts, strict=True))
    for name, pipeline, posts in (
        ("stock", exact, stock),
        ("memetag", fast, [r.image for r in rows]),
    ):
        verdicts = Moderator(pipeline).moderate(posts)
        read = texts if name == "stock" else [verdict.text for verdict in verdicts]
        f1 = np.mean(
            [word_f1(text, truth[r.image.name]) for r, text in zip(rows, read, strict=True)]
        )
        scores = [(verdict.risk or 0, verdict.scores.harmful or 0) for verdict in verdicts]
        aurocs = [
            roc_auc_score([row.harmful for row in rows], s) for s in zip(*scores, strict=True)
        ]
        print(f"| {source} | {name} |", *(f"{x:.3f} |" for x in (f1, *aurocs)), flush=True)
