"""The network of "MemeTAG: Keyword-Driven Meme Classification through Tag Embedding
Reconstruction".

Numbers in brackets are the paper's equations. Sizes that it leaves open are MemeCLIP's.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from memetag.models.features import Embedding
from memetag.models.layers import Standardise

HARMFUL = "harmful"  # the task behind the score; it is always first, with the classes no and yes
_ALPHA = 0.2
_SCALE = 30.0
_ROWS_AT_ONCE = 1024  # a long text on many frames makes thousands


def window_inputs(embeddings: Sequence[Embedding]) -> tuple[Tensor, Tensor, list[int]]:
    """A row for each window of each text, beside its picture, and the count for each picture."""
    counts = [len(e.text) for e in embeddings]
    image = np.stack([e.image for e in embeddings], dtype=np.float32).repeat(counts, axis=0)
    text = np.concatenate([e.text for e in embeddings], dtype=np.float32)
    return torch.from_numpy(image), torch.from_numpy(text), counts


class Branch(nn.Module):
    """One modality's way into the shared space."""

    def __init__(self, width: int, shared: int) -> None:
        super().__init__()
        self.scale = Standardise(width)
        self.projection = nn.Sequential(nn.Linear(width, shared), nn.Dropout(0.1))
        self.adapter = nn.Sequential(
            nn.Linear(shared, shared // 4, bias=False),
            nn.ReLU(),
            nn.Linear(shared // 4, shared, bias=False),
            nn.ReLU(),
        )
        self.norm = nn.LayerNorm(shared)
        # (1 + a)(1 + b) holds a and b as well as their product. From a bias of 0, what the picture
        # or the words say alone is lost in the fusion: validation AUROC is 0.79 rather than 0.87.
        nn.init.ones_(self.norm.bias)

    def forward(self, x: Tensor) -> Tensor:
        projected = self.projection(self.scale(x))  # (3, 4)
        adapted = self.adapter(projected)  # (5)
        blended: Tensor = self.norm(_ALPHA * adapted + (1 - _ALPHA) * projected)  # (6, 7)
        return blended


class ArcFace(nn.Module):
    def __init__(self, shared: int, classes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(classes, shared))

    def forward(self, x: Tensor) -> Tensor:
        """The plain cosines, which are what is served. (10)"""
        return functional.normalize(x, dim=-1) @ functional.normalize(self.weight, dim=-1).T

    @staticmethod
    def logits(cosines: Tensor, labels: Tensor, margin: float) -> Tensor:
        """For training: the true class's angle is widened by the margin. (11)"""
        angles = cosines.clamp(-1 + 1e-6, 1 - 1e-6).acos()
        true_class = functional.one_hot(labels, cosines.shape[1])
        return _SCALE * torch.cos(angles + margin * true_class)


class MemeTag(nn.Module):
    tag_vectors: Tensor  # (tags, width): each tag through ATIN, centred, of unit length
    tag_centre: Tensor  # (width,): the mean reconstruction

    def __init__(self, width: int, shared: int, classes: Sequence[int], tags: int) -> None:
        super().__init__()
        self.image, self.text = Branch(width, shared), Branch(width, shared)
        self.pre_output = nn.Sequential(
            nn.Dropout(0.4), nn.Linear(shared, shared), nn.ReLU(), nn.Dropout(0.2)
        )
        self.heads = nn.ModuleList(ArcFace(shared, n) for n in classes)
        self.reconstruction = nn.Sequential(
            nn.Linear(shared, shared // 2), nn.ReLU(), nn.Linear(shared // 2, width)
        )
        self.register_buffer("tag_vectors", torch.zeros(tags, width))
        self.register_buffer("tag_centre", torch.zeros(width))

    def forward(self, image: Tensor, text: Tensor) -> tuple[list[Tensor], Tensor]:
        """Each task's cosines (batch, classes), and the reconstructed tag (batch, width)."""
        fused = self.image(image) * self.text(text)  # (8)
        hidden = self.pre_output(fused)  # (9)
        tag = functional.normalize(self.reconstruction(fused), dim=-1)
        return [head(hidden) for head in self.heads], tag

    def worst_windows(self, embeddings: Sequence[Embedding]) -> tuple[Tensor, list[Tensor], Tensor]:
        """The margin of harm, the cosines and the tag of each picture's most harmful window."""
        image, text, counts = window_inputs(embeddings)
        device = self.tag_centre.device
        chunks = zip(
            torch.split(image, _ROWS_AT_ONCE), torch.split(text, _ROWS_AT_ONCE), strict=True
        )
        results = [self(i.to(device), t.to(device)) for i, t in chunks]
        cosines = [torch.cat(task) for task in zip(*(c for c, _ in results), strict=True)]
        tag = torch.cat([tag for _, tag in results])
        margin = (cosines[0][:, 1] - cosines[0][:, 0]).cpu()
        starts = np.cumsum([0, *counts[:-1]])
        worst = [
            int(s + m.argmax()) for s, m in zip(starts, torch.split(margin, counts), strict=True)
        ]
        return margin[worst], [task[worst] for task in cosines], tag[worst]

    def nearest_tags(self, tag: Tensor, count: int) -> Tensor:
        similarity = (tag - self.tag_centre) @ self.tag_vectors.T
        return similarity.topk(min(count, len(self.tag_vectors))).indices
