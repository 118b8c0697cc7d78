"""The weights of the gate and MemeTAG, as torch trains them.

The forward passes are those that are served, in `memetag.models.detectors`. They find the weights
by these modules' names, which are also the names in a bundle's files.
"""

from collections.abc import Sequence
from functools import partial

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from memetag.models.detectors.gate import siamese
from memetag.models.detectors.layers import Head, Weights, plain_head
from memetag.models.detectors.memetag import memetag


class Standardise(nn.Module):
    mean: Tensor
    spread: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("spread", torch.ones(()))

    def fit(self, x: Tensor) -> None:
        self.mean.copy_(x.mean(dim=0))
        self.spread.copy_((x - self.mean).std().clamp(min=1e-3))


class SiameseGate(nn.Module):
    def __init__(self, width: int, text_width: int) -> None:
        super().__init__()
        self.image_scale, self.text_scale = Standardise(width), Standardise(text_width)
        self.image = nn.ModuleDict({"0": nn.Linear(width, 2000), "2": nn.Linear(2000, 500)})
        self.text = nn.Linear(text_width, 500)
        self.decision = nn.Linear(1, 2)  # learns which side of the distance is "meme"
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, 0, 0.01)
                nn.init.normal_(layer.bias, 0.5, 0.01)

    def forward(self, image: Tensor, text: Tensor) -> list[Tensor]:
        return siamese(weights_of(self), image, text)


class Branch(nn.Module):
    def __init__(self, width: int, shared: int) -> None:
        super().__init__()
        self.scale = Standardise(width)
        self.projection = nn.ModuleDict({"0": nn.Linear(width, shared)})
        self.adapter = _narrowed(shared, shared // 4, shared, bias=False)
        self.norm = nn.LayerNorm(shared)
        # (1 + a)(1 + b) holds a and b as well as their product. From a bias of 0, what the picture
        # or the words say alone is lost in the fusion: validation AUROC is 0.79 rather than 0.87.
        nn.init.ones_(self.norm.bias)


class MemeTag(nn.Module):
    tag_vectors: Tensor  # (tags, width): each tag through ATIN, centred, of unit length
    tag_centre: Tensor  # (width,): the mean reconstruction

    def __init__(
        self, width: int, text_width: int, shared: int, classes: Sequence[int], tags: int
    ) -> None:
        super().__init__()
        self.image, self.text = Branch(width, shared), Branch(text_width, shared)
        self.pre_output = nn.ModuleDict({"1": nn.Linear(shared, shared)})
        self.heads = nn.ModuleList(nn.Embedding(n, shared) for n in classes)  # ArcFace's classes
        self.reconstruction = _narrowed(shared, shared // 2, width, bias=True)
        self.register_buffer("tag_vectors", torch.zeros(tags, width))
        self.register_buffer("tag_centre", torch.zeros(width))

    def forward(self, image: Tensor, text: Tensor) -> list[Tensor]:
        dropout = partial(functional.dropout, training=self.training)
        return memetag(weights_of(self), image, text, tasks=len(self.heads), dropout=dropout)

    def served(self) -> Head:
        weights = {name: x.numpy(force=True) for name, x in self.state_dict().items()}
        return plain_head(partial(memetag, tasks=len(self.heads)), weights)


def _narrowed(given: int, inner: int, found: int, *, bias: bool) -> nn.ModuleDict:
    return nn.ModuleDict({"0": nn.Linear(given, inner, bias), "2": nn.Linear(inner, found, bias)})


def weights_of(module: nn.Module) -> Weights:
    return module.state_dict(keep_vars=True)


def serialise(weights: Weights, dtype: torch.dtype = torch.float16) -> bytes:
    return safetensors.torch.save({k: v.to("cpu", dtype).contiguous() for k, v in weights.items()})
