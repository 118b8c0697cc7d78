"""The OCR networks on a card: in torch, and in few shapes, so that posts can share a batch."""

from collections.abc import Callable
from pathlib import Path

import torch

from memetag.models.ocr.lines import STEP
from memetag.models.runtime.device import Runtime
from memetag.models.runtime.gpu.batched import BatchedNetwork, Shape, precision
from memetag.models.runtime.gpu.onnx_in_torch import TorchGraph
from memetag.models.runtime.network import Array, Network

# Heights and widths, and the most in a batch. Most pictures are searched at 512 pixels.
_SHAPES = {
    "detector": {
        (384, 512): 16,
        (512, 512): 16,
        (768, 768): 8,
        (768, 1152): 4,
        (1152, 768): 4,
        (1024, 1024): 4,
    },
    "recogniser": {
        (height, width): most
        for height in (32, 48)
        for width, most in {256: 128, 512: 64, 896: 32, 1792: 16}.items()
    },
    "classifier": {(48, 192): 64},
}
_UNPADDED: dict[str, Callable[[Shape, Array], Array]] = {
    "detector": lambda size, chances: chances[:, : size[0], : size[1]],
    "recogniser": lambda size, steps: steps[: size[1] // STEP],
    "classifier": lambda _, chances: chances,
}


def batched_network(file: Path, runtime: Runtime) -> Network:
    """`file` is one of the exact ROLE.onnx."""
    graph = TorchGraph(file, runtime.device, precision(runtime))
    shapes: dict[Shape, int] = {(*size, 3): most for size, most in _SHAPES[file.stem].items()}
    network, cut = BatchedNetwork(graph, runtime, shapes, torch.uint8), _UNPADDED[file.stem]
    return lambda inputs: [cut(x.shape, y) for x, y in zip(inputs, network(inputs), strict=True)]
