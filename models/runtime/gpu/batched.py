"""A torch function as a network, with batches across posts. This is the GPU's path."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from memetag.models.runtime.batcher import Batcher
from memetag.models.runtime.device import Runtime
from memetag.models.runtime.gpu.cuda import CAPTURE_LOCK, CudaGraphs
from memetag.models.runtime.network import Array

Shape = tuple[int, ...]
# Takes a padded batch, and a row with each input's own shape. The padding holds what earlier
# batches left there, so it must have no effect on the output.
Forward = Callable[[Tensor, Tensor], Tensor]

_BATCH_SIZES = 4  # for each shape, each half of the one before


def precision(runtime: Runtime) -> torch.dtype:
    return torch.float16 if runtime.half else torch.float32


class _Batch(NamedTuple):
    inputs: Array
    sizes: Array
    run: Callable[[int], Tensor]  # gives the outputs of that many rows


class BatchedNetwork(Batcher[Array, Array]):
    """Each input goes into the smallest of `shapes` that holds it, and its output stays padded.

    `shapes` gives the most inputs in a batch, which is halved until it fits the card. Every batch
    is prepared here. An input that no shape holds runs alone, as it is.
    """

    def __init__(
        self, forward: Forward, runtime: Runtime, shapes: Mapping[Shape, int], dtype: torch.dtype
    ) -> None:
        self._forward = forward
        self._device = runtime.device
        room = max(rows * math.prod(shape) for shape, rows in shapes.items())
        room_for_sizes = max(rows * len(shape) for shape, rows in shapes.items())
        self._buffers = [torch.zeros(room, dtype=dtype), torch.ones(room_for_sizes).int()]
        prepare = self._without_a_graph
        if runtime.device == "cuda":
            self._buffers = [buffer.pin_memory() for buffer in self._buffers]
            prepare = CudaGraphs(self._outputs, self._buffers, runtime.processes).prepare
        # From the largest batch down, so that the smaller ones find their memory in its.
        in_order = sorted(shapes, key=lambda shape: -shapes[shape] * math.prod(shape))
        self._batches = {shape: self._prepared(prepare, shape, shapes[shape]) for shape in in_order}
        self._fitting = lru_cache(4096)(self._smallest_shape)
        super().__init__(self._in_batches, lambda x: self._fitting(x.shape), max(shapes.values()))

    def _smallest_shape(self, own: Shape) -> Shape:
        holding = (shape for shape in self._batches if np.less_equal(own, shape).all())
        return min(holding, key=math.prod, default=own)

    def _prepared(
        self, prepare: Callable[[list[Tensor]], Callable[[int], Tensor]], shape: Shape, rows: int
    ) -> list[_Batch]:
        batches: list[_Batch] = []
        while rows and len(batches) < _BATCH_SIZES:
            views = zip(self._buffers, [(rows, *shape), (rows, len(shape))], strict=True)
            inputs, sizes = (buffer[: math.prod(view)].view(view) for buffer, view in views)
            with suppress(torch.OutOfMemoryError):
                batches.append(_Batch(inputs.numpy(), sizes.numpy(), prepare([inputs, sizes])))
            rows //= 2
        if not batches:
            raise torch.OutOfMemoryError(f"The card has no room for one input of shape {shape}.")
        return batches

    def _without_a_graph(self, staged: list[Tensor]) -> Callable[[int], Tensor]:
        return lambda rows: self._outputs(*(x[:rows].to(self._device, copy=True) for x in staged))

    @torch.inference_mode()
    def _outputs(self, inputs: Tensor, sizes: Tensor) -> Tensor:
        return self._forward(inputs, sizes).float().contiguous()

    def _in_batches(self, inputs: list[Array]) -> list[Array]:
        if not (batches := self._batches.get(self._fitting(inputs[0].shape))):
            return [self._alone(x) for x in inputs]
        outputs: list[Array] = []
        most = len(batches[0].inputs)
        for start in range(0, len(inputs), most):
            part = inputs[start : start + most]
            batch = next(b for b in reversed(batches) if len(b.inputs) >= len(part))
            for row, x in enumerate(part):
                batch.inputs[row][tuple(map(slice, x.shape))] = x
            batch.sizes[: len(part)] = [x.shape for x in part]
            outputs.extend(batch.run(len(part)).numpy())
        return outputs

    def _alone(self, x: Array) -> Array:
        run = self._without_a_graph([torch.from_numpy(x[None].copy()), torch.tensor([x.shape])])
        with CAPTURE_LOCK:
            return run(1)[0].cpu().numpy()
