"""The OCR networks on a card: in torch, and in few shapes, so that posts can share a batch."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from memetag.models.runtime.device import Runtime
from memetag.models.runtime.gpu.batched import BatchedNetwork
from memetag.models.runtime.gpu.onnx_in_torch import TorchGraph
from memetag.models.runtime.network import Array, Network

_STEP = 128  # pixels
_BATCH = {"detector": 32, "recogniser": 64, "classifier": 256}


def batched_network(file: Path, runtime: Runtime) -> Network:
    """`file` is one of the exact ROLE.onnx."""
    network = BatchedNetwork(TorchGraph(file, runtime.device), runtime.device, _BATCH[file.stem])

    def detect(inputs: Sequence[Array]) -> list[Array]:
        pads = ([(0, -side % _STEP) for side in x.shape[:2]] + [(0, 0)] for x in inputs)
        chances = network([np.pad(x, pad) for x, pad in zip(inputs, pads, strict=True)])
        return [y[:, : x.shape[0], : x.shape[1]] for x, y in zip(inputs, chances, strict=True)]

    return detect if file.stem == "detector" else network
