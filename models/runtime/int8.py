"""Faster forms of ONNX networks for a CPU: matrix products in 8 bits."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from itertools import dropwhile
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime
import torch
from onnx.helper import make_graph, make_node
from onnx.numpy_helper import from_array, to_array
from onnxruntime.quantization import quantize_dynamic

from memetag.models.runtime.network import Array, CpuNetwork, EightBits

_FAITHFUL = 0.95  # the cosine between an 8-bit embedding and the exact one


def convert(
    encoder: torch.nn.Module, examples: Array, longest: int | None, file: Path, at_most: EightBits
) -> EightBits:
    """Write an encoder with as many of its products in 8 bits as leave its vectors faithful.

    A few tokens can have huge activations in the layers that narrow each block's MLP, and in
    8 bits they drown the others. CLIP's text tower and SigLIP's image tower both have them.
    """
    inputs = torch.from_numpy(examples)
    exact = encoder(inputs).numpy()
    model = export(encoder, inputs[:1], longest)
    widths = products(model)
    not_narrowing = [name for name, (inner, outer) in widths.items() if inner <= 2 * outer]
    choices: dict[EightBits, list[str]] = {"all": list(widths), "most": not_narrowing}
    for share, nodes in dropwhile(lambda choice: choice[0] != at_most, choices.items()):
        quantise(deepcopy(model), nodes, file)
        if (np.stack(CpuNetwork(file)(list(examples))) * exact).sum(axis=1).min() >= _FAITHFUL:
            return share
    onnx.save(model, file)
    return "none"


def export(module: torch.nn.Module, example: torch.Tensor, longest: int | None) -> onnx.ModelProto:
    """A network for one input at a time, whose length may vary up to `longest` if that is set."""
    shapes = ({1: torch.export.Dim("length", min=2, max=longest)},) if longest else None
    with TemporaryDirectory() as scratch, _quiet():
        file = Path(scratch, "exported.onnx")
        torch.onnx.export(module, (example,), file, dynamic_shapes=shapes, verbose=False)
        return folded(file)


def folded(file: Path) -> onnx.ModelProto:
    """With all that is constant worked out, so that each weight stands beside its operator."""
    result = file.with_suffix(".folded")  # beside it, since both may point to one file of weights
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(result)
    options.log_severity_level = 3
    onnxruntime.InferenceSession(file, options, disabled_optimizers=["MatMulAddFusion"])
    model = onnx.load(result)
    result.unlink()
    return model


def products(model: onnx.ModelProto) -> dict[str, tuple[int, int]]:
    """The widths in and out of each product with a weight matrix, in the order that they run."""
    shapes = {weight.name: weight.dims for weight in model.graph.initializer}
    return {
        node.name: (shape[0], shape[1])
        for node in model.graph.node
        if node.op_type == "MatMul" and len(shape := shapes.get(node.input[1], ())) == 2
    }


def convolutions_as_products(model: onnx.ModelProto, channels: int) -> list[str]:
    """Rewrite the blocks' 1×1 convolutions of at least this width, and name the new nodes.

    They are most of the OCR's cost, and ONNX Runtime's 8-bit convolution is slow.
    """
    graph = model.graph
    weights = {weight.name: weight for weight in graph.initializer}
    nodes, names = [], []
    for node in graph.node:
        if node.op_type != "Conv" or not _in_a_block(weights[node.input[1]], channels):
            nodes.append(node)
            continue
        (x, kernel, bias), y = node.input, node.output[0]
        weights[kernel].CopyFrom(from_array(to_array(weights[kernel])[:, :, 0, 0].T.copy(), kernel))
        nodes += [
            make_node("Transpose", [x], [f"{y}.rows"], perm=[0, 2, 3, 1]),
            make_node("MatMul", [f"{y}.rows", kernel], [f"{y}.product"], name=y),
            make_node("Add", [f"{y}.product", bias], [f"{y}.sum"]),
            make_node("Transpose", [f"{y}.sum"], [y], perm=[0, 3, 1, 2]),
        ]
        names.append(y)
    graph.CopyFrom(make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    return names


def _in_a_block(kernel: onnx.TensorProto, channels: int) -> bool:
    narrow, wide = sorted(kernel.dims[:2])
    return bool(kernel.dims[2:] == [1, 1] and narrow >= channels and wide <= 2 * narrow)


def quantise(model: onnx.ModelProto, nodes: list[str], file: Path) -> None:
    del model.graph.value_info[:]  # the exporter's shapes can contradict the quantiser's own
    with _quiet():
        # Without VNNI, x86 sums products in 16 bits, which the full range of weights overflows.
        quantize_dynamic(model, file, nodes_to_quantize=nodes, per_channel=True, reduce_range=True)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter and the quantiser print pages of advice that no user can act on."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
