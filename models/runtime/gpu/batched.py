"""A torch function as a network, with batches across posts. This is the GPU's path."""

import logging
import threading
from collections import Counter
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from memetag.models.runtime.batcher import Batcher
from memetag.models.runtime.network import Array

log = logging.getLogger(__name__)

# While a graph is captured, no other thread may capture one or wait for the whole card.
CAPTURE_LOCK = threading.Lock()

_USES_BEFORE_CAPTURE = 2  # cuDNN and cuBLAS set themselves up for a shape as they first run it
_MOST_GRAPHS = 256
_LARGEST_CAPTURED = 10 * 2**20  # bytes of input; beside more work, the launches cost little

_Forward = Callable[[Tensor], Tensor]


class BatchedNetwork(Batcher[Array, Array]):
    def __init__(self, forward: _Forward, device: str, max_batch: int) -> None:
        self._on_a_card = device == "cuda"
        self._forward = _CudaGraphs(forward) if self._on_a_card else forward
        super().__init__(self._split_to_fit, lambda x: x.shape, max_batch)

    def _split_to_fit(self, inputs: list[Array]) -> list[Array]:
        try:
            return self._as_one_batch(inputs)
        except torch.OutOfMemoryError:
            if len(inputs) == 1:
                raise
        # Outside the handler, whose traceback keeps the failed batch's memory alive.
        half = len(inputs) // 2
        return self._split_to_fit(inputs[:half]) + self._split_to_fit(inputs[half:])

    @torch.inference_mode()
    def _as_one_batch(self, inputs: list[Array]) -> list[Array]:
        # Filled up to a power of two, so that few shapes occur.
        filling = inputs[:1] * (2 ** (len(inputs) - 1).bit_length() - len(inputs))
        batch = torch.from_numpy(np.stack(inputs + filling))
        output = self._forward(batch.pin_memory() if self._on_a_card else batch)
        return list(output[: len(inputs)].float().numpy())


class _CudaGraphs:
    """From the host to the card and back. A shape that recurs is replayed as one CUDA graph.

    Each network has a stream of its own, so its copies overlap with the others' work.
    """

    def __init__(self, forward: _Forward) -> None:
        self._forward = forward
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._stream.wait_stream(torch.cuda.current_stream())  # which brought the weights
        # One pool serves all graphs, since they run in turn and each output is copied at once.
        self._pool = torch.cuda.graph_pool_handle()
        self._uses: Counter[torch.Size] = Counter()
        self._graphs: dict[torch.Size, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}

    def __call__(self, batch: Tensor) -> Tensor:
        with torch.cuda.stream(self._stream):
            self._uses[batch.shape] += 1
            if self._worth_a_graph(batch):
                self._capture(batch.cuda())
            if batch.shape not in self._graphs:
                return self._forward(batch.cuda(non_blocking=True)).cpu()
            graph, given, found = self._graphs[batch.shape]
            given.copy_(batch, non_blocking=True)
            graph.replay()
            return found.cpu()

    def _worth_a_graph(self, batch: Tensor) -> bool:
        """True at most once for a shape."""
        recurs = self._uses[batch.shape] == _USES_BEFORE_CAPTURE + 1
        return recurs and batch.nbytes <= _LARGEST_CAPTURED and len(self._graphs) < _MOST_GRAPHS

    def _capture(self, given: Tensor) -> None:
        graph = torch.cuda.CUDAGraph()
        try:
            with CAPTURE_LOCK, torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                found = self._forward(given)
        except RuntimeError as error:  # such as an encoder that reads a value back on the way
            log.warning("Running batches of %s without a CUDA graph: %s", given.shape, error)
        else:
            self._graphs[given.shape] = graph, given, found
