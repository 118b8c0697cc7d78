"""A head on a card: in fp32, as one network of one shape, so that posts can share a batch."""

from collections.abc import Mapping
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from memetag.models.detectors.layers import Forward, Head
from memetag.models.runtime.device import Runtime
from memetag.models.runtime.gpu.batched import BatchedNetwork
from memetag.models.runtime.network import Array

_ROWS_IN_A_BATCH = 64


def batched_head(
    forward: Forward, weights: Mapping[str, Array], widths: tuple[int, int], runtime: Runtime
) -> Head:
    """`widths` are those of a picture's vector and a text's."""
    there = {name: torch.as_tensor(x, device=runtime.device) for name, x in weights.items()}
    outputs = forward(weights, *(np.ones((1, width), np.float32) for width in widths))
    ends = accumulate(x.size for x in outputs)
    columns = [
        end - 1 if x.ndim == 1 else slice(end - x.size, end)
        for x, end in zip(outputs, ends, strict=True)
    ]

    def side_by_side(rows: Tensor, _: Tensor) -> Tensor:
        return torch.column_stack(forward(there, rows[:, : widths[0]], rows[:, widths[0] :]))

    shapes: dict[tuple[int, ...], int] = {(sum(widths),): _ROWS_IN_A_BATCH}
    network = BatchedNetwork(side_by_side, runtime, shapes, torch.float32)

    def head(image: Array, text: Array) -> list[Array]:
        found = np.array(network(list(np.concatenate([image, text], axis=1))))
        return [found[:, each] for each in columns]

    return head
