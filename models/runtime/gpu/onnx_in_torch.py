"""Runs the OCR networks' ONNX graphs in torch, on padded batches, as if there were no padding.

It knows the operators of those three networks at opset 11, in the forms that they use. They average
over the whole picture and attend along the whole line, so unmasked padding changes what they read.
"""

import operator
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor
from torch.nn import functional

from memetag.models.runtime.gpu.fusion import fused

_CHANNELS_LAST = torch.channels_last  # as the pixels come, and as tensor cores want them


class TorchGraph:
    def __init__(self, file: Path, device: str, dtype: torch.dtype) -> None:
        self._input, self._steps, constants = fused(file)
        self._dtype = dtype
        # Shapes stay on the host: a CUDA graph cannot hold a copy to or from the card.
        indices = {step.inputs[1] for step in self._steps if step.operator == "Gather"}
        scales = {name for s in self._steps if s.operator == "Resize" for name in s.inputs[1:]}
        self._constants = {}
        for name, array in constants.items():
            value = torch.from_numpy(array.copy())
            if name in indices:
                value = value.to(device)
            elif value.is_floating_point() and name not in scales:
                layout = _CHANNELS_LAST if value.ndim == 4 else torch.contiguous_format
                value = value.to(device, dtype, memory_format=layout)
            self._constants[name] = value
        self._last_use = {name: step for step in self._steps for name in step.inputs}

    def __call__(self, pixels: Tensor, sizes: Tensor) -> Tensor:
        """Each picture's own height and width must be multiples of the network's stride."""
        padding = _Padding(pixels, sizes, self._dtype)
        operators = _OPERATORS | {
            "Cast": partial(_cast, self._dtype),
            "Conv": partial(_conv, padding),
            "GlobalAveragePool": partial(_mean, padding, axes=[2, 3]),
            "MaxPool": partial(_max_pool, padding),
            "ReduceMean": partial(_mean, padding),
            "Softmax": partial(_softmax, padding),
        }
        values = {**self._constants, self._input: pixels}
        for step in self._steps:
            inputs = (values[name] for name in step.inputs)
            values[step.output] = operators[step.operator](*inputs, **step.attributes)
            for name in {name for name in step.inputs if self._last_use[name] is step}:
                del values[name]
        return values[step.output]


class _Padding:
    """Which part of a batch is its pictures, at each scale that a network has."""

    def __init__(self, pixels: Tensor, sizes: Tensor, dtype: torch.dtype) -> None:
        _, height, width, _ = pixels.shape
        own_height, own_width = sizes[:, :2, None, None, None].unbind(1)
        down, across = (torch.arange(side, device=sizes.device) for side in (height, width))
        self._mask = ((down[:, None] < own_height) & (across < own_width)).to(dtype)
        self.share_of_rows = (own_height / height).to(dtype)
        self.share = (own_height * own_width / (height * width)).to(dtype)

    def mask(self, height: int, width: int) -> Tensor:  # (batch, 1, height, width), of 1 and 0
        down, across = self._mask.shape[2] // height, self._mask.shape[3] // width
        return self._mask[:, :, : down * height : down, : across * width : across]

    def window_input(self, x: Tensor, a: dict[str, Any]) -> Tensor:
        """With zeros wherever a window can reach past a picture's right or lower edge."""
        if any(k > 1 and s == 1 for k, s in zip(a["kernel_shape"], a["strides"], strict=True)):
            x = x * self.mask(*x.shape[2:])
        if a.get("auto_pad") == b"SAME_UPPER":  # the odd pixel of padding goes after
            x = functional.pad(
                x, [side for k in reversed(a["kernel_shape"]) for side in ((k - 1) // 2, k // 2)]
            )
        return x


def _cast(dtype: torch.dtype, x: Tensor, to: int) -> Tensor:
    if to != onnx.TensorProto.FLOAT:
        return x.long()
    if x.dtype == torch.uint8:
        return x.to(dtype, memory_format=_CHANNELS_LAST)
    return x.float()  # a symbol's id, and half precision counts only up to 2,048


def _conv(
    padding: _Padding, x: Tensor, weight: Tensor, bias: Tensor | None = None, **a: Any
) -> Any:
    if a["kernel_shape"] == a["strides"] == [1, 1] and a["group"] == 1:
        # A product adds its bias in the same kernel, and a convolution takes a second one.
        return functional.linear(x.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)
    x, pads = padding.window_input(x, a), a.get("pads", [0, 0])[:2]
    return functional.conv2d(x, weight, bias, a["strides"], pads, a["dilations"], a["group"])


def _max_pool(padding: _Padding, x: Tensor, **a: Any) -> Tensor:
    """Those that pad follow a ReLU, so zeros are as good as minus infinity."""
    return functional.max_pool2d(padding.window_input(x, a), a["kernel_shape"], a["strides"])


def _mean(padding: _Padding, x: Tensor, axes: list[int], **_: Any) -> Tensor:
    share = padding.share if 3 in axes else padding.share_of_rows
    return (x * padding.mask(*x.shape[2:])).mean(axes, keepdim=True) / share


def _softmax(padding: _Padding, x: Tensor, axis: int) -> Tensor:
    if x.ndim == 4:  # attention: (batch, heads, steps, steps)
        x = x + padding.mask(1, x.shape[3]).log()
    return x.softmax(axis)


def _hard_sigmoid(x: Tensor, alpha: float, **_: Any) -> Tensor:
    return functional.hardsigmoid(x if abs(6 * alpha - 1) < 1e-5 else 6 * alpha * x)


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
    "Concat": lambda *xs, axis: torch.cat(xs, axis),
    "ConvTranspose": lambda x, w, b, **a: functional.conv_transpose2d(x, w, b, a["strides"]),
    "Div": operator.truediv,
    "Gather": lambda x, indices, axis: x.index_select(axis, indices),
    "Gelu": functional.gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": functional.hardswish,
    "LayerNorm": lambda x, w, b, epsilon: functional.layer_norm(x, w.shape, w, b, epsilon),
    "Linear": lambda x, w, b: functional.linear(x, w.T, b),
    "MatMul": operator.matmul,
    "Mul": operator.mul,
    "ReduceMax": lambda x, axes: x.amax(axes, keepdim=True),
    "Relu": torch.relu,
    "Reshape": _reshape,
    "Resize": lambda x, _, scales, **a: functional.interpolate(x, scale_factor=scales[2:].tolist()),
    "Shape": lambda x: torch.tensor(x.shape),
    "Sigmoid": torch.sigmoid,
    "Slice": _slice,
    "Squeeze": lambda x, axes: x.squeeze(tuple(axes)),
    "Sub": operator.sub,
    "Swish": functional.silu,
    "Transpose": lambda x, perm: x.permute(perm),
    "Unsqueeze": lambda x, axes: x.unsqueeze(*axes),
}
