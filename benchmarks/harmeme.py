"""The MemeTAG paper's experiment on HarMeme, with its ablation and some baselines.

    python benchmarks/harmeme.py HARMEME_FOLDER --keywords FILE [--encoder NAME] [--brief]

FILE is JSON Lines of {image, keywords}. The words go through CLIP, as in the paper, and there is no
gate. An image in which OCR finds no text counts as found harmless.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

from memetag.cli.output import progress
from memetag.models.detectors.gate import gate_inputs
from memetag.models.detectors.memetag import HARMFUL, MemeTagDetector
from memetag.models.encoders.clip import Clip
from memetag.models.runtime.device import Runtime
from memetag.trainer.data.datasets import read_datasets
from memetag.trainer.data.samples import Sampler
from memetag.trainer.data.splits import leaks, near_copies
from memetag.trainer.evaluate.metrics import point_metrics
from memetag.trainer.fit.fitting import Inputs
from memetag.trainer.fit.keywords import Keywords, exactly_ten
from memetag.trainer.fit.memetag import fit_memetag, split_memes
from memetag.trainer.settings import DEFAULT_ENCODER, TrainSettings

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--keywords", type=Path, required=True)
parser.add_argument("--encoder", default=DEFAULT_ENCODER)
parser.add_argument("--split", choices=["test", "val"], default="test")
parser.add_argument("--brief", action="store_true", help="Leave out the ablation and baselines.")
given = parser.parse_args()
folder, split = given.folder, given.split
settings = TrainSettings(linear_weight=0)
runtime = Runtime.choose(settings)
sampler = Sampler.load(runtime, progress)
encoder = Clip.load(given.encoder, runtime)
both = Inputs(encoder).encoders
everything = sampler.encode("Reading images", read_datasets([folder]), both)
samples = [s for s in everything if s.features.with_words]
train, val = split_memes(samples)
test = [s for s in samples if s.example.split == split]
unread = [s for s in everything if s.example.split == split and not s.features.with_words]
pairs = [s.pair(both) for s in test]
truth = np.array([s.example.harmful for s in test + unread])

copies = near_copies(train + test, encoder.picture)
leaked = [i - len(train) for i in leaks([s.example for s in train + test], copies)]


def show(name, runs, without=()):
    rows = np.delete(np.arange(len(truth)), list(without))
    scores = [np.append(run, np.zeros(len(unread)))[rows] for run in runs]
    results = [point_metrics(truth[rows], s, s >= 0.5) for s in scores]
    cells = []
    for metric in ("auroc", "accuracy", "macro_f1"):
        values = [result[metric] for result in results]
        cells.append(f"{np.mean(values):.3f}" + (f" ± {np.std(values):.3f}" if runs[1:] else ""))
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


rows = map(json.loads, given.keywords.read_text().splitlines())
written = {(given.keywords.parent / row["image"]).resolve(): row["keywords"] for row in rows}
rows = [exactly_ten(written[sample.example.image.resolve()]) for sample in train]
keywords = Keywords(rows=rows, origin=given.keywords.name)
validation_aurocs = []


def memetag(**changes):
    fitted, _ = fit_memetag(
        train, val, keywords, Inputs(encoder), settings.model_copy(update=changes), progress
    )
    detector = MemeTagDetector(fitted.spec, fitted.files, runtime)
    score = fitted.spec.scores[HARMFUL]
    validation_aurocs.append(score.validation["auroc"])
    findings = detector.findings(pairs)
    return [score.calibration(finding.margins[HARMFUL]) for finding in findings]


def probe(tower):
    x, x_val = (gate_inputs([s.pair(both) for s in rows])[tower] for rows in (train, val))
    y, y_val = ([s.example.harmful for s in rows] for rows in (train, val))
    fits = [LogisticRegression(C=c, max_iter=2000).fit(x, y) for c in (0.3, 1, 3, 10, 30)]
    best = max(fits, key=lambda fit: fit.score(x_val, y_val))
    return best.predict_proba(gate_inputs(pairs)[tower])[:, 1]


runs = [memetag(seed=seed) for seed in range(3)]
print(f"{encoder.name}: held-out AUROC {np.mean(validation_aurocs):.3f}")
print("| | AUROC | Accuracy | Macro-F1 |\n|---|---|---|---|")
show("MemeTAG, 3 seeds", runs)
if given.brief:
    sys.exit()
show(f"The same, without the {len(leaked)} images that have a near-copy in training", runs, leaked)
show("MemeTAG with λ = 0, 3 seeds", [memetag(seed=seed, reconstruction=0) for seed in range(3)])
show("Linear probe, image only", [probe(0)])
show("Linear probe, text only", [probe(1)])
show('The text contains "trump"', [[float("trump" in s.features.text.lower()) for s in test]])
