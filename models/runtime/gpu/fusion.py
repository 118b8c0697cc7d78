"""The OCR networks' ONNX graphs, with each run of small operators made into one."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx.helper import get_attribute_value
from onnx.numpy_helper import to_array

from memetag.models.runtime.network import Array


class Step(NamedTuple):
    operator: str
    inputs: list[str]
    attributes: dict[str, Any]
    output: str


# How Paddle's exporter spells each activation. In these networks, nothing else looks the same.
_ACTIVATIONS = {
    "Gelu": ["Div", "Erf", "Add", "Mul", "Mul"],
    "HardSwish": ["Add", "Clip", "Mul", "Div"],
    "Swish": ["Sigmoid", "Mul"],
}
# Its squares would overflow in half precision. torch's own operator sums in full precision.
_LAYER_NORM = ["ReduceMean", "Sub", "Pow", "ReduceMean", "Add", "Sqrt", "Div", "Mul", "Add"]


def fused(file: Path) -> tuple[str, list[Step], dict[str, Array]]:
    """The name of the input, the steps, of which the last gives the output, and the constants."""
    graph = onnx.load(file).graph
    constants = {tensor.name: to_array(tensor) for tensor in graph.initializer}
    same: dict[str, str] = {}
    plain = []
    for node in graph.node:
        inputs, [output] = [same.get(name, name) for name in node.input], node.output
        attributes = {a.name: get_attribute_value(a) for a in node.attribute}
        if node.op_type == "Constant":
            constants[output] = to_array(attributes["value"])
        elif node.op_type == "Identity":
            same[output] = inputs[0]
        elif node.op_type == "Reshape" and inputs[0] in constants:
            constants[output] = constants[inputs[0]].reshape(constants[inputs[1]])
        else:
            plain.append(Step(node.op_type, inputs, attributes, output))
    steps = []
    while plain:
        step, count = _first(plain, constants)
        steps.append(step._replace(output=plain[count - 1].output))
        del plain[:count]
    used = {name for step in steps for name in step.inputs}
    return graph.input[0].name, steps, {name: constants[name] for name in used & constants.keys()}


def _first(steps: list[Step], constants: dict[str, Array]) -> tuple[Step, int]:
    """One step that does the work of the first few, and how many those are."""
    first, operators = steps[0], [step.operator for step in steps[: len(_LAYER_NORM)]]
    x = first.inputs[0]
    for name, spelled in _ACTIVATIONS.items():
        if operators[: len(spelled)] == spelled:
            return first._replace(operator=name, inputs=[x], attributes={}), len(spelled)
    match operators:
        case _ if operators == _LAYER_NORM:
            epsilon, weight, bias = (steps[at].inputs[1] for at in (4, 7, 8))
            attributes = {"epsilon": constants[epsilon].item()}
            return Step("LayerNorm", [x, weight, bias], attributes, ""), len(_LAYER_NORM)
        case ["Conv" | "ConvTranspose" | "MatMul", "Add", *_] if steps[1].inputs[1] in constants:
            bias = steps[1].inputs[1]
            constants[bias] = constants[bias].reshape(-1)
            operator = "Linear" if first.operator == "MatMul" else first.operator
            return first._replace(operator=operator, inputs=[*first.inputs, bias]), 2
        case ["Conv", "BatchNormalization", *_]:
            kernel, bias = first.inputs[1], steps[1].inputs[2]
            scale, shift, mean, variance = (constants[name] for name in steps[1].inputs[1:])
            factor = scale / np.sqrt(variance + steps[1].attributes["epsilon"])
            constants[kernel] = constants[kernel] * factor[:, None, None, None]
            constants[bias] = shift - mean * factor
            return first._replace(inputs=[x, kernel, bias]), 2
    return first, 1
