"""RapidOCR's networks, rewritten to take RGB bytes and to return only what is needed.

Each is written as ROLE.onnx, which is exact, and as ROLE-cpu.onnx, which is partly in 8 bits.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, TensorProto
from onnx.helper import make_graph, make_model, make_node, make_tensor_value_info
from onnx.numpy_helper import from_array, to_array

from memetag.models.runtime import int8
from memetag.models.runtime.network import Array

# In narrower layers, changing to 8 bits and back costs more than it saves.
_CHANNELS_FOR_8_BITS = {"detector": 192, "recogniser": 96}


def convert(role: str, original: Path, folder: Path) -> None:
    model = onnx.load(original)
    graph = model.graph
    # The networks were trained on BGR in [-1, 1], channels first.
    constants = {"bgr": np.array([2, 1, 0]), "half": np.array(127.5, np.float32)}
    if role == "recogniser":
        characters = {p.key: p.value for p in model.metadata_props}["character"].rstrip("\n")
        symbols = ["", *characters.split("\n"), " "]
        constants["space_at"] = np.array([len(symbols) - 1])
    graph.initializer.extend(from_array(value, name) for name, value in constants.items())
    nodes = [
        make_node("Transpose", ["pixels"], ["planes"], perm=[0, 3, 1, 2]),
        make_node("Gather", ["planes", "bgr"], ["reordered"], axis=1),
        make_node("Cast", ["reordered"], ["real"], to=TensorProto.FLOAT),
        make_node("Sub", ["real", "half"], ["centred"]),
        make_node("Div", ["centred", "half"], [graph.input[0].name]),
        *graph.node,
    ]
    pixels = make_tensor_value_info("pixels", TensorProto.UINT8, ["n", "height", "width", 3])
    output = graph.output[0].name
    if role == "recogniser":
        # Its output is 75 kB for every 8 pixels of a line: too much to copy off a GPU.
        nodes = [
            *_for_any_height(nodes),
            *_likeliest(output),
            make_node("Cast", ["likeliest"], ["symbol"], to=TensorProto.FLOAT),
            make_node("Concat", ["symbol", "chance", "space"], ["steps"], axis=2),
        ]
        output = "steps"
    graph.CopyFrom(make_graph(nodes, role, [pixels], [_floats(output)], graph.initializer))
    onnx.save(model, folder / f"{role}.onnx")

    fast = int8.folded(folder / f"{role}.onnx")
    if role == "recogniser":
        (folder / "characters.txt").write_text(characters, encoding="utf-8")
        _split_off_symbols(fast, symbols, folder)
    file = folder / f"{role}-cpu.onnx"
    if channels := _CHANNELS_FOR_8_BITS.get(role):
        int8.quantise(fast, int8.convolutions_as_products(fast, channels), file)
    else:
        onnx.save(fast, file)


def _floats(name: str) -> onnx.ValueInfoProto:
    return make_tensor_value_info(name, TensorProto.FLOAT, None)


def _for_any_height(nodes: list[NodeProto]) -> list[NodeProto]:
    """The recogniser pools three rows, which is what a strip of 48 pixels leaves."""
    [at] = (i for i, node in enumerate(nodes) if node.op_type == "AveragePool")
    return [
        *nodes[:at],
        make_node("ReduceMean", nodes[at].input, ["row"], axes=[2]),
        make_node("AveragePool", ["row"], nodes[at].output, kernel_shape=[1, 2], strides=[1, 2]),
        *nodes[at + 1 :],
    ]


def _likeliest(chances: str) -> list[NodeProto]:
    return [
        make_node("ArgMax", [chances], ["likeliest"], axis=2),
        make_node("ReduceMax", [chances], ["chance"], axes=[2]),
        make_node("Gather", [chances, "space_at"], ["space"], axis=2),
    ]


def _split_off_symbols(model: onnx.ModelProto, symbols: list[str], folder: Path) -> None:
    """End the recogniser before its last layer, and write that for all symbols and for ASCII."""
    graph = model.graph
    at = max(i for i, node in enumerate(graph.node) if node.op_type == "MatMul")
    product, total = graph.node[at : at + 2]
    weights = {weight.name: weight for weight in graph.initializer}
    matrix, bias = (to_array(weights.pop(node.input[1])) for node in (product, total))
    for name, kept in (("ascii", [s.isascii() for s in symbols]), ("all", [True] * len(symbols))):
        layer = _symbol_layer(matrix[:, kept], bias[kept], np.flatnonzero(kept), model)
        file = folder / f"symbols-{name}.onnx"
        if name == "all":
            int8.quantise(layer, list(int8.products(layer)), file)
        else:
            onnx.save(layer, file)
    states = [_floats(product.input[0])]
    graph.CopyFrom(make_graph(graph.node[:at], "body", graph.input, states, list(weights.values())))


def _symbol_layer(matrix: Array, bias: Array, ids: Array, like: onnx.ModelProto) -> onnx.ModelProto:
    """For each step, the likeliest of these symbols, its chance, a space's, and its logit."""
    constants = {"matrix": matrix, "bias": bias, "ids": ids.astype(np.float32)}
    constants["space_at"] = np.array([len(ids) - 1])
    nodes = [
        make_node("MatMul", ["states", "matrix"], ["product"], name="product"),
        make_node("Add", ["product", "bias"], ["logits"]),
        make_node("Softmax", ["logits"], ["chances"], axis=2),
        *_likeliest("chances"),
        make_node("Gather", ["ids", "likeliest"], ["symbol"]),
        make_node("ReduceMax", ["logits"], ["logit"], axes=[2]),
        make_node("Concat", ["symbol", "chance", "space", "logit"], ["steps"], axis=2),
    ]
    states = make_tensor_value_info("states", TensorProto.FLOAT, ["n", "time", len(matrix)])
    weights = [from_array(value, name) for name, value in constants.items()]
    graph = make_graph(nodes, "symbols", [states], [_floats("steps")], weights)
    return make_model(graph, opset_imports=like.opset_import, ir_version=like.ir_version)
