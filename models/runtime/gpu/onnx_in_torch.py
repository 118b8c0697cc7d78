"""Runs the OCR networks' ONNX graphs in torch, so that a GPU needs no second CUDA runtime.

It knows the operators of those three networks at opset 11, in the forms that they use.
"""

import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx.helper import get_attribute_value
from onnx.numpy_helper import to_array
from torch import Tensor
from torch.nn import functional

_TYPES = {
    onnx.TensorProto.FLOAT: torch.float32,
    onnx.TensorProto.INT32: torch.int32,
    onnx.TensorProto.INT64: torch.int64,
}


class TorchGraph:
    def __init__(self, file: Path, device: str) -> None:
        graph = onnx.load(file).graph
        self._input, self._output = graph.input[0].name, graph.output[0].name
        constants = {tensor.name: tensor for tensor in graph.initializer}
        constants |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
        nodes = [node for node in graph.node if node.op_type != "Constant"]
        # Shapes stay on the host: a CUDA graph cannot hold a copy to or from the card.
        indices = {node.input[1] for node in nodes if node.op_type == "Gather"}
        on_host = {name for node in nodes if node.op_type == "Resize" for name in node.input[1:]}
        self._constants = {}
        for name, tensor in constants.items():
            value = torch.from_numpy(to_array(tensor).copy())
            weight = name in indices or (value.is_floating_point() and name not in on_host)
            self._constants[name] = value.to(device) if weight else value
        last_use = {name: step for step, node in enumerate(nodes) for name in node.input}
        self._steps = [
            (
                _OPERATORS[node.op_type],
                list(node.input),
                {a.name: get_attribute_value(a) for a in node.attribute},
                node.output[0],
                {name for name in node.input if last_use[name] == step},
            )
            for step, node in enumerate(nodes)
        ]

    def __call__(self, batch: Tensor) -> Tensor:
        values = {**self._constants, self._input: batch}
        for function, inputs, attributes, output, finished in self._steps:
            values[output] = function(*(values[name] for name in inputs), **attributes)
            for name in finished:
                del values[name]
        return values[self._output]


def _auto_padded(x: Tensor, a: dict[str, Any], value: float) -> Tensor:
    """For a stride of 1: the odd pixel of padding goes after."""
    if a.get("auto_pad") != b"SAME_UPPER":
        return x
    pads = [side for k in reversed(a["kernel_shape"]) for side in ((k - 1) // 2, k // 2)]
    return functional.pad(x, pads, value=value)


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **a: Any) -> Tensor:
    x, padding = _auto_padded(x, a, 0), a.get("pads", [0, 0])[:2]
    return functional.conv2d(x, weight, bias, a["strides"], padding, a["dilations"], a["group"])


def _max_pool(x: Tensor, **a: Any) -> Tensor:
    return functional.max_pool2d(_auto_padded(x, a, -torch.inf), a["kernel_shape"], a["strides"])


def _batch_norm(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, **a: Any) -> Any:
    return functional.batch_norm(x, mean, var, scale, bias, eps=a["epsilon"])


def _reshape(x: Tensor, shape: Tensor) -> Tensor:
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape.tolist())])


def _slice(x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor, *steps: Tensor) -> Tensor:
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(axes.tolist()):
        index[axis] = slice(int(starts[i]), int(ends[i]), int(steps[0][i]) if steps else None)
    return x[tuple(index)]


_OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Add": operator.add,
    "ArgMax": lambda x, axis: x.argmax(axis, keepdim=True),
    "AveragePool": lambda x, **a: functional.avg_pool2d(x, a["kernel_shape"], a["strides"]),
    "BatchNormalization": _batch_norm,
    "Cast": lambda x, to: x.to(_TYPES[to]),
    "Clip": torch.clamp,
    "Concat": lambda *xs, axis: torch.cat(xs, axis),
    "Conv": _conv,
    "ConvTranspose": lambda x, w, **a: functional.conv_transpose2d(x, w, stride=a["strides"]),
    "Div": operator.truediv,
    "Erf": torch.erf,
    "Gather": lambda x, indices, axis: x.index_select(axis, indices),
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
    "HardSigmoid": lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1),
    "Identity": lambda x: x,
    "MatMul": operator.matmul,
    "MaxPool": _max_pool,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "ReduceMax": lambda x, axes: x.amax(axes, keepdim=True),
    "ReduceMean": lambda x, axes, keepdims=1: x.mean(axes, keepdim=bool(keepdims)),
    "Relu": torch.relu,
    "Reshape": _reshape,
    "Resize": lambda x, _, scales, **a: functional.interpolate(x, scale_factor=scales[2:].tolist()),
    "Shape": lambda x: torch.tensor(x.shape),
    "Sigmoid": torch.sigmoid,
    "Slice": _slice,
    "Softmax": lambda x, axis: x.softmax(axis),
    "Sqrt": torch.sqrt,
    "Squeeze": lambda x, axes: x.squeeze(tuple(axes)),
    "Sub": operator.sub,
    "Transpose": lambda x, perm: x.permute(perm),
    "Unsqueeze": lambda x, axes: x.unsqueeze(*axes),
}
