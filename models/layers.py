"""Layers that the gate and MemeTAG share."""

import torch
from torch import Tensor, nn


class Standardise(nn.Module):
    """CLIP's vectors sit in a narrow cone. This centres and spreads them."""

    mean: Tensor
    spread: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("spread", torch.ones(()))

    def fit(self, x: Tensor) -> None:
        self.mean.copy_(x.mean(dim=0))
        self.spread.copy_((x - self.mean).std().clamp(min=1e-3))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.spread
