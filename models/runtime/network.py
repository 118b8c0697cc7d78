"""A neural network that many threads call at once, each with the inputs of its own post."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

import onnxruntime
from numpy.typing import NDArray

Array = NDArray[Any]
EightBits = Literal["all", "most", "none"]  # of a network's matrix products


class Network(Protocol):
    def __call__(self, inputs: Sequence[Array], /) -> list[Array]:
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
        self._session = onnxruntime.InferenceSession(
            model,
            options,
            ["CPUExecutionProvider"],
            disabled_optimizers=["SkipLayerNormFusion"],  # slower than the two steps that it joins
        )
        self._input = self._session.get_inputs()[0].name

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        return [self._session.run(None, {self._input: x[None]})[0][0] for x in inputs]
