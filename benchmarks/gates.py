"""Both gates on the test images that have text: by source, and with a source left out of training.

python benchmarks/gates.py GATE_FOLDER [SOURCE_TO_LEAVE_OUT]
"""

import sys
from pathlib import Path

import numpy as np

from memetag.cli.output import progress
from memetag.models.bundles.manifest import MEME
from memetag.models.detectors.gate import Gate, gate_inputs
from memetag.models.encoders.clip import Clip
from memetag.models.runtime.device import Runtime
from memetag.trainer.data.datasets import read_datasets
from memetag.trainer.data.samples import Sampler
from memetag.trainer.evaluate.metrics import point_metrics
from memetag.trainer.fit.fitting import Inputs
from memetag.trainer.fit.gate import fit_gate, thumbnails
from memetag.trainer.settings import DEFAULT_ENCODER, TrainSettings

folder, left_out = Path(sys.argv[1]), sys.argv[2] if sys.argv[2:] else "posters"
runtime = Runtime.choose(TrainSettings())
sampler = Sampler.load(runtime, progress)
encoder = Clip.load(DEFAULT_ENCODER, runtime)
inputs = Inputs(encoder)
both = inputs.encoders
samples = sampler.encode("Reading images", read_datasets([folder]), both)
samples = [s for s in samples if s.features.with_words]
test = [s for s in samples if s.example.split == "test"]
small = thumbnails(test, inputs, sampler)
samples += thumbnails([s for s in samples if s.example.split == "train"], inputs, sampler)
truth, sources = map(
    np.array, zip(*[(s.example.meme, s.example.source) for s in test], strict=True)
)

columns = {}
for kind in ("siamese", "cca"):
    for name, without in ((kind, None), (f"{kind}, no {left_out}", left_out)):
        rows = [s for s in samples if s.example.source != without]
        fitted = fit_gate(rows, inputs, TrainSettings(gate=kind), progress)
        gate, score = Gate(fitted.spec, fitted.files, runtime).network, fitted.spec.scores[MEME]
        margins, _ = gate(*gate_inputs([s.pair(both) for s in test + small]))
        scores = np.array([score.calibration(margin) for margin in margins.tolist()])
        passed, small_passed = np.split(scores >= score.threshold, [len(test)])
        metrics = point_metrics(truth, scores[: len(test)], passed)
        columns[name] = {"Macro-F1": metrics["macro_f1"], "Meme recall": metrics["recall"]} | {
            f"Passed: {source} ({sum(sources == source)})": passed[sources == source].mean()
            for source in dict.fromkeys(sources)
        }
        columns[name][f"Passed: non-memes as thumbnails ({len(small)})"] = small_passed.mean()

print("| |", " | ".join(columns), "|\n|---|---|---|---|---|")
for row in columns["siamese"]:
    print(f"| {row} |", " | ".join(f"{column[row]:.3f}" for column in columns.values()), "|")
