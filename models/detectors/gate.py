"""The two gates of "Meme vs. Non-meme Classification using Visuo-linguistic Association".

CLIP and the text model stand in for the paper's VGG-16 and sentence encoder.
"""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from memetag.models.bundles.manifest import MEME, DetectorSpec
from memetag.models.detectors.detector import Finding
from memetag.models.detectors.paired import Pair, PairDetector, PairOptions, Standardise, filled
from memetag.models.runtime.device import Runtime


class Gate(PairDetector):
    kind = "gate"

    class Options(PairOptions):
        kind: Literal["siamese", "cca"]
        memes_are: Literal["near", "far"]
        components: int = 0  # of the CCA gate
        support_vectors: int = 0

    def __init__(self, spec: DetectorSpec, files: Mapping[str, bytes], runtime: Runtime) -> None:
        super().__init__(spec, files, runtime)
        options = self.Options.model_validate(spec.options)

        def build() -> nn.Module:
            if options.kind == "siamese":
                return SiameseGate(*options.widths)
            return CcaSvmGate(*options.widths, options.components, options.support_vectors)

        self._device = runtime.device
        self.network = filled(build, files[spec.files[0]]).to(runtime.device)

    def findings(self, pairs: list[Pair]) -> list[Finding]:
        margins, distances = self.network(*(x.to(self._device) for x in gate_inputs(pairs)))
        return [
            Finding({MEME: margin}, distance=round(distance, 4))
            for margin, distance in zip(margins.tolist(), distances.tolist(), strict=True)
        ]


def gate_inputs(pairs: Sequence[Pair]) -> tuple[Tensor, Tensor]:
    """A row for each picture. The gate takes a long text as the mean of its windows."""
    image = np.stack([pair.image for pair in pairs], dtype=np.float32)
    text = np.stack([pair.text.mean(axis=0, dtype=np.float32) for pair in pairs])
    return torch.from_numpy(image), nn.functional.normalize(torch.from_numpy(text), dim=-1)


class SiameseGate(nn.Module):
    """Projects picture and words into one space, and decides by the distance between them."""

    def __init__(self, width: int, text_width: int) -> None:
        super().__init__()
        self.image_scale, self.text_scale = Standardise(width), Standardise(text_width)
        self.image = nn.Sequential(nn.Linear(width, 2000), nn.ReLU(), nn.Linear(2000, 500))
        self.text = nn.Linear(text_width, 500)
        self.decision = nn.Linear(1, 2)  # learns which side of the distance is "meme"
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, 0, 0.01)
                nn.init.normal_(layer.bias, 0.5, 0.01)

    def forward(self, image: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
        """The log-odds of "meme" and the distance, each (batch,)."""
        gap = self.image(self.image_scale(image)) - self.text(self.text_scale(text))
        distance = gap.norm(dim=-1)
        other, meme = self.decision(distance[:, None]).unbind(dim=-1)
        return meme - other, distance


class CcaSvmGate(nn.Module):
    """An RBF SVM on the canonical components of picture and words. scikit-learn fits both."""

    support: Tensor
    dual: Tensor
    intercept: Tensor
    gamma: Tensor

    def __init__(self, width: int, text_width: int, components: int, support_vectors: int) -> None:
        super().__init__()
        self.image, self.text = nn.Linear(width, components), nn.Linear(text_width, components)
        self.register_buffer("support", torch.zeros(support_vectors, 2 * components))
        self.register_buffer("dual", torch.zeros(support_vectors))
        self.register_buffer("intercept", torch.zeros(()))
        self.register_buffer("gamma", torch.zeros(()))

    def forward(self, image: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
        """The SVM's margin for "meme" and the distance between the components, each (batch,)."""
        p, q = self.image(image), self.text(text)
        squared = torch.cdist(torch.cat([p, q], dim=-1), self.support) ** 2
        return torch.exp(-self.gamma * squared) @ self.dual + self.intercept, (p - q).norm(dim=-1)
