"""A neural network that many threads call at once, each with the inputs of its own post."""

import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
_Request = tuple[Array, Future[Array]]


class Network(Protocol):
    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        """One output for each input. Neither has a batch axis, and shapes may differ."""


class CpuNetwork:
    """ONNX Runtime on the calling thread, an input at a time.

    Batches gain nothing on a core, and int8 networks scale their activations over the whole
    batch, which would let one post change another's score.
    """

    def __init__(self, model: Path | bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.enable_mem_pattern = False  # it keeps a plan for every shape that it has seen
        options.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        self._input = self._session.get_inputs()[0].name

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        return [self._session.run(None, {self._input: x[None]})[0][0] for x in inputs]


class BatchedNetwork:
    """A torch function that runs all waiting inputs of one shape together, whoever sent them."""

    def __init__(self, forward: Callable[[Tensor], Tensor], device: str, max_batch: int) -> None:
        self._forward = forward
        self._device = device
        self._max_batch = max_batch
        self._waiting: queue.SimpleQueue[_Request] = queue.SimpleQueue()
        self._running = threading.Lock()

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        requests: list[_Request] = [(x, Future()) for x in inputs]
        for request in requests:
            self._waiting.put(request)
        # Inputs pile up while one caller has the device; the next to get it runs them all.
        with self._running:
            if not all(future.done() for _, future in requests):
                self._run_waiting()
        return [future.result() for _, future in requests]

    def _run_waiting(self) -> None:
        by_shape: dict[tuple[int, ...], list[_Request]] = defaultdict(list)
        for _ in range(self._waiting.qsize()):
            request = self._waiting.get()
            by_shape[request[0].shape].append(request)
        for group in by_shape.values():
            for start in range(0, len(group), self._max_batch):
                batch = group[start : start + self._max_batch]
                try:
                    outputs = self._run([x for x, _ in batch])
                except Exception as error:  # noqa: BLE001 (raised again in each caller)
                    for _, future in batch:
                        future.set_exception(error)
                else:
                    for (_, future), output in zip(batch, outputs, strict=True):
                        future.set_result(output)

    def _run(self, inputs: list[Array]) -> list[Array]:
        try:
            with torch.inference_mode():
                batch = torch.from_numpy(np.stack(inputs)).to(self._device)
                return list(self._forward(batch).float().cpu().numpy())
        except torch.OutOfMemoryError:
            if len(inputs) == 1:
                raise
        # Outside the handler, whose traceback keeps the failed batch's memory alive.
        half = len(inputs) // 2
        return self._run(inputs[:half]) + self._run(inputs[half:])
