"""The two gates of "Meme vs. Non-meme Classification using Visuo-linguistic Association".

CLIP and the text model stand in for the paper's VGG-16 and sentence encoder.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from memetag.models.bundles.manifest import MEME, DetectorSpec
from memetag.models.detectors.detector import Finding
from memetag.models.detectors.layers import (
    Tensor,
    Weights,
    length,
    linear,
    relu,
    standardised,
    unit,
)
from memetag.models.detectors.paired import Pair, PairDetector, PairOptions
from memetag.models.runtime.device import Runtime
from memetag.models.runtime.network import Array


class Gate(PairDetector):
    kind = "gate"

    class Options(PairOptions):
        kind: Literal["siamese", "cca"]
        memes_are: Literal["near", "far"]
        components: int = 0  # of the CCA gate
        support_vectors: int = 0

    def __init__(self, spec: DetectorSpec, files: Mapping[str, bytes], runtime: Runtime) -> None:
        kind = self.Options.model_validate(spec.options).kind
        super().__init__(spec, files, runtime, siamese if kind == "siamese" else cca_svm, {})

    def findings(self, pairs: list[Pair]) -> list[Finding]:
        margins, distances = self.network(*gate_inputs(pairs))
        return [
            Finding({MEME: margin}, distance=round(distance, 4))
            for margin, distance in zip(margins.tolist(), distances.tolist(), strict=True)
        ]


def gate_inputs(pairs: Sequence[Pair]) -> tuple[Array, Array]:
    """A row for each picture. The gate takes a long text as the mean of its windows."""
    image = np.stack([pair.image for pair in pairs], dtype=np.float32)
    text = np.stack([pair.text.mean(axis=0, dtype=np.float32) for pair in pairs])
    return image, unit(text)


def siamese(w: Weights, image: Tensor, text: Tensor) -> list[Tensor]:
    """Projects picture and words into one space, and decides by the distance between them.

    Gives the log-odds of "meme" and the distance, each (batch,).
    """
    hidden = relu(linear(w, "image.0", standardised(w, "image_scale", image)))
    gap = linear(w, "image.2", hidden) - linear(w, "text", standardised(w, "text_scale", text))
    distance = length(gap)
    other, meme = linear(w, "decision", distance[:, None]).T
    return [meme - other, distance]


def cca_svm(w: Weights, image: Tensor, text: Tensor) -> list[Tensor]:
    """An RBF SVM on the canonical components of picture and words. scikit-learn fits both.

    Gives the SVM's margin for "meme" and the distance between the components, each (batch,).
    """
    p, q = linear(w, "image", image), linear(w, "text", text)
    support, components = w["support"], p.shape[1]  # a support vector is a p, then a q
    products = p @ support[:, :components].T + q @ support[:, components:].T
    squared = (p**2 + q**2).sum(-1)[:, None] - 2 * products + (support**2).sum(-1)
    return [math.e ** (-w["gamma"] * squared) @ w["dual"] + w["intercept"], length(p - q)]
