"""Training either gate."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn.cross_decomposition import CCA
from sklearn.decomposition import PCA
from sklearn.metrics import roc_auc_score
from sklearn.svm import SVC
from torch import Tensor
from torch.nn import functional

from memetag.models.bundles.manifest import MEME, DetectorSpec
from memetag.models.detectors.gate import Gate, cca_svm, gate_inputs, siamese
from memetag.models.detectors.layers import Weights
from memetag.models.post import Content
from memetag.trainer.data.examples import Example
from memetag.trainer.data.samples import Progress, Sample, Sampler, content_of, shrunk
from memetag.trainer.fit.fitting import (
    Fitted,
    Inputs,
    by_source,
    calibrated,
    optimise,
    require_both,
)
from memetag.trainer.fit.memory import memory_of
from memetag.trainer.fit.networks import SiameseGate, serialise
from memetag.trainer.settings import TrainSettings

_FILE = "gate.safetensors"
_COMPONENTS = 30
_THUMBNAIL_SIDES = (224, 400)


def fit_gate(
    samples: Sequence[Sample], inputs: Inputs, settings: TrainSettings, progress: Progress
) -> Fitted:
    train, val = ([s for s in samples if s.example.split == split] for split in ("train", "val"))
    labels, truth = ([s.example.meme for s in split] for split in (train, val))
    require_both("memes", labels, truth)
    pairs = [sample.pair(inputs.encoders) for sample in train]
    torch.manual_seed(settings.seed)
    image, text = map(torch.from_numpy, gate_inputs(pairs))
    held_out = [torch.from_numpy(x) for x in gate_inputs([s.pair(inputs.encoders) for s in val])]
    if settings.gate == "siamese":
        # Training settles on a side within its first steps, whether or not it is the better one.
        sides = [fit_siamese(image, text, torch.tensor(labels), side, progress) for side in (1, -1)]
        gate = max(sides, key=lambda weights: roc_auc_score(truth, siamese(weights, *held_out)[0]))
        forward, sizes = siamese, (0, 0)
    else:
        gate = fit_cca_svm(image, text, torch.tensor(labels))
        forward, sizes = cca_svm, (len(gate["image.bias"]), len(gate["support"]))

    margins, distances = (x.numpy() for x in forward(gate, *held_out))
    is_meme = np.array(truth, bool)
    found = calibrated(margins.tolist(), truth)
    lowest = np.quantile(margins[is_meme], 1 - settings.gate_recall)
    options = Gate.Options(
        kind=settings.gate,
        **inputs.options(pairs[0]),
        memes_are="near" if distances[is_meme].mean() < distances[~is_meme].mean() else "far",
        components=sizes[0],
        support_vectors=sizes[1],
    )
    precision = torch.float16 if settings.gate == "siamese" else torch.float32
    # A meme that is dropped is never scored, so the gate errs towards passing.
    threshold = min(0.5, found.calibration(float(lowest)))
    spec = DetectorSpec(
        name="gate",
        kind=Gate.kind,
        needs="words",
        scores={MEME: found.model_copy(update={"threshold": threshold})},
        files=[_FILE, *inputs.files],
        options=options.model_dump(),
        about=f"A {settings.gate} gate on {inputs.about}; memes are its {options.memes_are} side",
        trained_on=by_source(s.example for s in train),
    )
    memory = memory_of([pair.summary for pair in pairs], [bool(label) for label in labels])
    return Fitted.of(spec, {_FILE: serialise(gate, precision), **inputs.files}, memory)


def thumbnails(samples: Sequence[Sample], inputs: Inputs, sampler: Sampler) -> list[Sample]:
    """Small copies of the non-memes: scraped memes are often thumbnails, and size is no clue."""

    def thumbnail(example: Example) -> Content:
        content = content_of(example)
        side = random.Random(content.sha256).randint(*_THUMBNAIL_SIDES)
        return replace(content, image=shrunk(content, side))

    others = [s.example for s in samples if not s.example.meme]
    small = sampler.encode("Reading thumbnails", others, inputs.encoders, thumbnail)
    return [sample for sample in small if sample.features.with_words]


def fit_siamese(
    image: Tensor, text: Tensor, labels: Tensor, side: int, progress: Progress
) -> Weights:
    """It starts with memes as the far side of the distance if `side` is 1, and the near if -1."""
    gate = SiameseGate(image.shape[1], text.shape[1])
    gate.image_scale.fit(image)
    gate.text_scale.fit(text)
    with torch.no_grad():
        gate.decision.weight[1] += side / 2
        gate.decision.bias[1] -= side / 2 * gate(image, text)[1].mean()

    def loss(rows: Tensor) -> Tensor:
        margin, _ = gate(image[rows], text[rows])
        return functional.binary_cross_entropy_with_logits(margin, labels[rows].float())

    # At the paper's rate, the last layer's bias would need 100,000 steps to reach the boundary.
    groups: list[dict[str, Any]] = [
        {"params": [*gate.image.parameters(), *gate.text.parameters()], "lr": 6e-5},
        {"params": gate.decision.parameters(), "lr": 1e-2},
    ]
    adam = torch.optim.Adam(groups, fused=True)
    optimise("Gate", gate, adam, loss, rows=len(labels), batch=64, epochs=12, progress=progress)
    return gate.state_dict()


def fit_cca_svm(image: Tensor, text: Tensor, labels: Tensor) -> Weights:
    # With few rows for its width, CCA finds perfect correlations in noise: reduce the width first.
    width = min(128, image.shape[1], text.shape[1], max(1, len(labels) // 8))
    components = min(_COMPONENTS, width)
    reducers = [PCA(width, svd_solver="full").fit(x.double()) for x in (image, text)]

    def reduced(pair: Sequence[Tensor]) -> list[np.ndarray]:
        return [pca.transform(x.double()) for pca, x in zip(reducers, pair, strict=True)]

    cca = CCA(components, max_iter=5000).fit(*reduced([image, text]))
    features = np.hstack(cca.transform(*reduced([image, text])))
    gamma = 1 / (features.shape[1] * features.var())
    svm = SVC(C=1.0, kernel="rbf", gamma=gamma).fit(features, labels)

    # Both steps are affine, so their weights can be read off their effect on the unit vectors.
    widths = image.shape[1], text.shape[1]
    bases = [torch.cat([torch.zeros(1, n), torch.eye(max(widths), n)]) for n in widths]
    p, q = (x[: n + 1] for x, n in zip(cca.transform(*reduced(bases)), widths, strict=True))
    state = {
        "image.weight": (p[1:] - p[0]).T,
        "image.bias": p[0],
        "text.weight": (q[1:] - q[0]).T,
        "text.bias": q[0],
        "support": svm.support_vectors_,
        "dual": svm.dual_coef_[0],
        "intercept": svm.intercept_[0],
        "gamma": gamma,
    }
    return {name: torch.tensor(value, dtype=torch.float32) for name, value in state.items()}
