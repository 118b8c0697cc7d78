"""Base models for `hate_speech`, each fine-tuned alike on a sample: accuracy against speed.

python benchmarks/text_models.py TRAINING.jsonl HELD_OUT.jsonl ROWS MODEL...
"""

import random
import sys
import time
from pathlib import Path

from sklearn.metrics import roc_auc_score

from memetag.cli.output import progress
from memetag.models.budget import Budget
from memetag.models.detectors import load_detector
from memetag.models.features import Frame
from memetag.models.runtime.device import Runtime
from memetag.trainer.data.datasets import read_datasets
from memetag.trainer.fit.fitting import of_split
from memetag.trainer.fit.text import fit_text
from memetag.trainer.settings import TrainSettings

training, held_out, rows, *models = sys.argv[1:]
rng = random.Random(0)
examples = read_datasets([Path(training)])
examples = rng.sample(of_split(examples, "train"), int(rows)) + rng.sample(
    of_split(examples, "val"), 1000
)
outside = rng.sample(of_split(read_datasets([Path(held_out)]), "val"), 1000)

print("| Base model | Validation AUROC | Held-out corpus AUROC | CPU-ms a text | MB |")
for name in models:
    settings = TrainSettings(text_model=name, text_epochs=1)
    runtime = Runtime.choose(settings)
    fitted = fit_text(examples, [], settings, runtime, progress)
    detector = load_detector(fitted.spec, fitted.files, runtime)
    start = time.thread_time()
    found = [detector.detect([Frame(index=0, text=e.text)], Budget())[0] for e in outside]
    milliseconds = 1000 * (time.thread_time() - start) / len(outside)
    auroc = roc_auc_score([e.harmful for e in outside], [f.margins["hate_speech"] for f in found])
    inside = fitted.spec.scores["hate_speech"].validation["auroc"]
    megabytes = max(map(len, fitted.files.values())) >> 20
    print(f"| {name} | {inside:.3f} | {auroc:.3f} | {milliseconds:.1f} | {megabytes} |")
