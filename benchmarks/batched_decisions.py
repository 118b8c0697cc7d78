"""How many decisions change on the GPU's path, since thresholds were set on the CPU's features.

    python benchmarks/batched_decisions.py DATA [--count N] [--device cuda]

It takes validation and test memes, half of them labelled as harmful or borderline. With no card,
the same batches run on the CPU in half precision.
"""

import argparse
import json
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from rapidfuzz import fuzz
from torch.nn import functional

from memetag import Moderator
from memetag.models.pipeline import Pipeline
from memetag.models.runtime.device import Runtime
from memetag.models.settings import ModelSettings


def sample(data: Path, count: int) -> dict[Path, str]:
    file = data / "memes/labelled.jsonl"
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    rows = [row for row in rows if row["split"] != "train"]
    random.Random(0).shuffle(rows)
    harmless = [row for row in rows if row["label"] == "none"][: count // 2]
    others = [row for row in rows if row["label"] != "none"][: count - len(harmless)]
    return {file.parent / row["image"]: row["label"] for row in harmless + others}


def summed_in_full(operator):
    """As tensor cores do it: half precision in and out. Most CPUs' own way is far slower."""

    def run(x, *rest):
        full = (y.float() if isinstance(y, torch.Tensor) else y for y in (x, *rest))
        return operator(*full).to(x.dtype)

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--count", type=int, default=150)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cpu")
    given = parser.parse_args()
    labels = sample(given.data, given.count)
    plain = Pipeline.load(ModelSettings(device="cpu"))
    before = Moderator(plain).moderate(labels)
    if given.device == "cpu":
        functional.linear = summed_in_full(functional.linear)
        functional.conv2d = summed_in_full(functional.conv2d)
    runtime = replace(Runtime.choose(ModelSettings(device=given.device)), batched=True, half=True)
    after = Moderator(Pipeline(plain.bundle, runtime, plain.judge)).moderate(labels)

    pairs = list(zip(before, after, strict=True))
    changes = Counter(
        f"{a.decision} to {b.decision} ({label})"
        for (a, b), label in zip(pairs, labels.values(), strict=True)
        if a.decision != b.decision
    )
    print(f"Decisions that change: {changes.total()} of {len(pairs)}", dict(changes))
    for name, verdicts in (("8 bits", before), ("Batched", after)):
        flagged = Counter(
            "harmless" if label == "none" else "others"
            for verdict, label in zip(verdicts, labels.values(), strict=True)
            if verdict.decision != "allow"
        )
        print(f"{name}, not allowed: {dict(flagged)}")
    alike = np.array([fuzz.ratio(a.text or "", b.text or "") for a, b in pairs])
    same = alike == 100
    changed = sum(a.decision != b.decision for a, b in pairs if a.text == b.text)
    print(
        f"Same words: {same.sum()}, of which {changed} change. Mean likeness: {alike.mean():.1f}%"
    )
    shifts = np.array([(b.risk or 0) - (a.risk or 0) for a, b in pairs])
    median, high = np.percentile(np.abs(shifts), [50, 95])
    print(f"Risk moves by {shifts.mean():+.4f} on average; median {median:.4f}, p95 {high:.4f}")


if __name__ == "__main__":
    main()
