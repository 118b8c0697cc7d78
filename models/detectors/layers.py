"""Layers over named weights, in operations that numpy arrays and torch tensors share.

So a network is written once: a CPU serves it with numpy, and a card and the trainer use torch.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from memetag.models.runtime.network import Array

Tensor: TypeAlias = Any  # numpy's or torch's
Weights: TypeAlias = Mapping[str, Tensor]
Forward: TypeAlias = Callable[[Weights, Tensor, Tensor], list[Tensor]]
# A forward pass with its weights, on rows of picture and text vectors.
Head: TypeAlias = Callable[[Array, Array], list[Array]]

_ROWS_AT_ONCE = 1024  # a long text on many frames makes thousands


def plain_head(forward: Forward, weights: Mapping[str, Array]) -> Head:
    """In numpy, on the calling thread."""

    def head(image: Array, text: Array) -> list[Array]:
        parts = (slice(i, i + _ROWS_AT_ONCE) for i in range(0, len(image), _ROWS_AT_ONCE))
        found = [forward(weights, image[rows], text[rows]) for rows in parts]
        return [np.concatenate(output) for output in zip(*found, strict=True)]

    return head


def linear(w: Weights, name: str, x: Tensor, *, bias: bool = True) -> Tensor:
    y = x @ w[f"{name}.weight"].T
    return y + w[f"{name}.bias"] if bias else y


def relu(x: Tensor) -> Tensor:
    return x.clip(min=0)


def standardised(w: Weights, name: str, x: Tensor) -> Tensor:
    """An encoder's vectors sit in a narrow cone. This centres and spreads them."""
    return (x - w[f"{name}.mean"]) / w[f"{name}.spread"]


def layer_norm(w: Weights, name: str, x: Tensor) -> Tensor:
    centred = x - x.mean(-1)[..., None]
    spread = ((centred**2).mean(-1)[..., None] + 1e-5) ** 0.5
    return centred / spread * w[f"{name}.weight"] + w[f"{name}.bias"]


def length(x: Tensor) -> Tensor:
    """Of each row. It is never quite 0, where it could not divide and would have no gradient."""
    return (x**2).sum(-1).clip(min=1e-24) ** 0.5


def unit(x: Tensor) -> Tensor:
    return x / length(x)[..., None]
