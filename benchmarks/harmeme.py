"""The MemeTAG paper's experiment on HarMeme, with its ablation and some baselines.

    python benchmarks/harmeme.py HARMEME_FOLDER [--encoder NAME] [--brief]

Other settings come from the trainer's variables, such as MEMETAG_KEYWORDS. There is no gate. An
image in which OCR finds no text counts as found harmless.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

from memetag.cli.output import progress
from memetag.models.detectors.gate import gate_inputs
from memetag.models.detectors.memetag import HARMFUL, MemeTagDetector
from memetag.models.detectors.paired import PairEncoders
from memetag.models.encoders.clip import Clip
from memetag.models.runtime.device import Runtime
from memetag.trainer.data.datasets import read_datasets
from memetag.trainer.data.samples import Sampler
from memetag.trainer.data.splits import leaks, near_copies
from memetag.trainer.evaluate.metrics import point_metrics
from memetag.trainer.fit.keywords import keywords_for
from memetag.trainer.fit.memetag import fit_memetag, split_memes
from memetag.trainer.settings import DEFAULT_ENCODER, TrainSettings

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--encoder", default=DEFAULT_ENCODER)
parser.add_argument("--split", choices=["test", "val"], default="test")
parser.add_argument("--brief", action="store_true", help="Leave out the ablation and baselines.")
given = parser.parse_args()
folder, split = given.folder, given.split
settings = TrainSettings()
runtime = Runtime.choose(settings)
sampler = Sampler.load(runtime, progress)
encoder = Clip.load(given.encoder, runtime)
both = PairEncoders(encoder.picture, encoder.text)
everything = sampler.encode("Reading images", read_datasets([folder]), both)
samples = [s for s in everything if s.features.with_words]
train, val = split_memes(samples)
test = [s for s in samples if s.example.split == split]
unread = [s for s in everything if s.example.split == split and not s.features.with_words]
pairs = [s.pair(both) for s in test]
truth = np.array([s.example.harmful for s in test + unread])

copies = near_copies([s.pair(both) for s in train + test])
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


keywords = keywords_for(train, encoder, settings, sampler)
true_keywords = keywords_for(test, encoder, settings, sampler).rows
tag_precision, validation_aurocs = [], []


def memetag(**changes):
    fitted = fit_memetag(
        train, val, keywords, encoder, settings.model_copy(update=changes), progress
    )
    detector = MemeTagDetector(fitted.spec, fitted.files, runtime)
    score = fitted.spec.scores[HARMFUL]
    validation_aurocs.append(score.validation["auroc"])
    findings = detector.findings(pairs)
    if tags := detector.options.tags:
        shown, commonest = [finding.tags for finding in findings], [tags[:5]] * len(test)
        tag_precision.append([precision(shown), precision(commonest)])
    return [score.calibration(finding.margins[HARMFUL]) for finding in findings]


def precision(tags):
    return np.mean([np.isin(row, true) for row, true in zip(tags, true_keywords, strict=True)])


def probe(tower):
    x, x_val = (gate_inputs([s.pair(both) for s in rows])[tower] for rows in (train, val))
    y, y_val = ([s.example.harmful for s in rows] for rows in (train, val))
    fits = [LogisticRegression(C=c, max_iter=2000).fit(x, y) for c in (0.3, 1, 3, 10, 30)]
    best = max(fits, key=lambda fit: fit.score(x_val, y_val))
    return best.predict_proba(gate_inputs(pairs)[tower])[:, 1]


runs = [memetag(seed=seed) for seed in range(5)]
print(f"{encoder.name}: validation AUROC {np.mean(validation_aurocs):.3f}")
print(
    "Precision of five tags: {:.3f}; of the five commonest: {:.3f}".format(
        *np.mean(tag_precision, 0)
    )
)
print("| | AUROC | Accuracy | Macro-F1 |\n|---|---|---|---|")
show("MemeTAG, 5 seeds", runs)
if given.brief:
    sys.exit()
show(f"The same, without the {len(leaked)} images that have a near-copy in training", runs, leaked)
show("MemeTAG with λ = 0, 5 seeds", [memetag(seed=seed, reconstruction=0) for seed in range(5)])
show("Linear probe, image only", [probe(0)])
show("Linear probe, text only", [probe(1)])
show('The text contains "trump"', [[float("trump" in s.features.text.lower()) for s in test]])
