"""The two gates of "Meme vs. Non-meme Classification using Visuo-linguistic Association".

CLIP's towers stand in for the paper's VGG-16 and sentence encoder.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from memetag.models.features import Embedding
from memetag.models.layers import Standardise


def gate_inputs(embeddings: Sequence[Embedding]) -> tuple[Tensor, Tensor]:
    """A row for each picture. The gate takes a long text as the mean of its windows."""
    image = np.stack([e.image for e in embeddings], dtype=np.float32)
    text = np.stack([e.text.mean(axis=0, dtype=np.float32) for e in embeddings])
    return torch.from_numpy(image), nn.functional.normalize(torch.from_numpy(text), dim=-1)


class SiameseGate(nn.Module):
    """Projects picture and words into one space, and decides by the distance between them."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.image_scale, self.text_scale = Standardise(width), Standardise(width)
        self.image = nn.Sequential(nn.Linear(width, 2000), nn.ReLU(), nn.Linear(2000, 500))
        self.text = nn.Linear(width, 500)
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

    def __init__(self, width: int, components: int, support_vectors: int) -> None:
        super().__init__()
        self.image, self.text = nn.Linear(width, components), nn.Linear(width, components)
        self.register_buffer("support", torch.zeros(support_vectors, 2 * components))
        self.register_buffer("dual", torch.zeros(support_vectors))
        self.register_buffer("intercept", torch.zeros(()))
        self.register_buffer("gamma", torch.zeros(()))

    def forward(self, image: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
        """The SVM's margin for "meme" and the distance between the components, each (batch,)."""
        p, q = self.image(image), self.text(text)
        squared = torch.cdist(torch.cat([p, q], dim=-1), self.support) ** 2
        return torch.exp(-self.gamma * squared) @ self.dual + self.intercept, (p - q).norm(dim=-1)
