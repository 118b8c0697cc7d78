"""RapidOCR's PP-OCR networks, wrapped to take RGB bytes and to return only what is needed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Self

import numpy as np

from memetag.models.batched import BatchedNetwork
from memetag.models.network import Array, CpuNetwork, Network
from memetag.models.runtime import Runtime, fingerprint

_FILES = {
    "detector": "PP-OCRv6_det_small.onnx",
    "recogniser": "PP-OCRv6_rec_small.onnx",
    "classifier": "ch_ppocr_mobile_v2.0_cls_mobile.onnx",
}
_INT8_RECOGNISER = "recogniser-int8.onnx"
_CONVERSION = 3  # raise it when `_convert` changes
_GPU_STEP = 128  # pixels
_GPU_BATCH = {"detector": 32, "recogniser": 64, "classifier": 256}


@dataclass(frozen=True, kw_only=True)
class OcrNetworks:
    detector: Network  # (height, width, 3) -> (1, height, width): the chance of text
    recogniser: (
        Network  # (32 or 48, width, 3) -> (width / 8, 2): the likeliest symbol and its chance
    )
    classifier: Network  # (48, 192, 3) -> (2,): the chances of upright and upside down
    symbols: list[str]  # the first is CTC's blank
    width_step: int  # lines are padded to a multiple of it, so that a GPU finds equal shapes
    fingerprint: str

    @classmethod
    @lru_cache(maxsize=1)
    def load(cls, runtime: Runtime) -> Self:
        name = fingerprint(distribution("rapidocr").version, _FILES, _CONVERSION)
        folder = runtime.converted(f"ocr-{name}", _convert)
        characters = (folder / "characters.txt").read_text(encoding="utf-8").split("\n")
        return cls(
            **{role: _network(folder, role, runtime) for role in _FILES},
            symbols=["", *characters, " "],
            width_step=_GPU_STEP if runtime.batched else 16,
            fingerprint=fingerprint(name, runtime.device, runtime.batched),
        )


def _network(folder: Path, role: str, runtime: Runtime) -> Network:
    file = folder / f"{role}.onnx"
    if not runtime.batched:
        return CpuNetwork(folder / _INT8_RECOGNISER if role == "recogniser" else file)
    from memetag.models.onnx_in_torch import TorchGraph

    network = BatchedNetwork(TorchGraph(file, runtime.device), runtime.device, _GPU_BATCH[role])
    return _in_few_shapes(network) if role == "detector" else network


def _in_few_shapes(detector: Network) -> Network:
    """Only pictures of one shape can share a batch."""

    def detect(inputs: Sequence[Array]) -> list[Array]:
        pads = ([(0, -side % _GPU_STEP) for side in x.shape[:2]] + [(0, 0)] for x in inputs)
        chances = detector([np.pad(x, pad) for x, pad in zip(inputs, pads, strict=True)])
        return [y[:, : x.shape[0], : x.shape[1]] for x, y in zip(inputs, chances, strict=True)]

    return detect


def _convert(folder: Path) -> None:
    import onnx
    from onnx.helper import make_node, make_tensor_value_info
    from onnx.numpy_helper import from_array

    from memetag.models import int8

    for role, file in _FILES.items():
        model = onnx.load(str(distribution("rapidocr").locate_file(f"rapidocr/models/{file}")))
        graph = model.graph
        # The networks were trained on BGR in [-1, 1], channels first.
        constants = {"bgr": np.array([2, 1, 0]), "half": np.array(127.5, np.float32)}
        graph.initializer.extend(from_array(value, name) for name, value in constants.items())
        nodes = [
            make_node("Transpose", ["pixels"], ["planes"], perm=[0, 3, 1, 2]),
            make_node("Gather", ["planes", "bgr"], ["reordered"], axis=1),
            make_node("Cast", ["reordered"], ["real"], to=onnx.TensorProto.FLOAT),
            make_node("Sub", ["real", "half"], ["centred"]),
            make_node("Div", ["centred", "half"], [graph.input[0].name]),
            *graph.node,
        ]
        graph.input[0].CopyFrom(
            make_tensor_value_info("pixels", onnx.TensorProto.UINT8, ["n", "height", "width", 3])
        )
        if role == "recogniser":
            # It pools three rows, which is all that a strip of 48 leaves. Take any number.
            [at] = (i for i, node in enumerate(nodes) if node.op_type == "AveragePool")
            pool, pairs = nodes[at], [1, 2]
            nodes[at : at + 1] = [
                make_node("ReduceMean", pool.input, ["row"], axes=[2]),
                make_node("AveragePool", ["row"], pool.output, kernel_shape=pairs, strides=pairs),
            ]
            # Its output is 75 kB for every 8 pixels of a line: too much to copy off a GPU.
            chances = graph.output[0].name
            nodes += [
                make_node("ArgMax", [chances], ["likeliest"], axis=2),
                make_node("Cast", ["likeliest"], ["symbol"], to=onnx.TensorProto.FLOAT),
                make_node("ReduceMax", [chances], ["chance"], axes=[2]),
                make_node("Concat", ["symbol", "chance"], ["steps"], axis=2),
            ]
            graph.output[0].CopyFrom(
                make_tensor_value_info("steps", onnx.TensorProto.FLOAT, ["n", "time", 2])
            )
            characters = {p.key: p.value for p in model.metadata_props}["character"]
            (folder / "characters.txt").write_text(characters.rstrip("\n"), encoding="utf-8")
        graph.CopyFrom(
            onnx.helper.make_graph(nodes, role, graph.input, graph.output, graph.initializer)
        )
        onnx.save(model, folder / f"{role}.onnx")

    model = int8.folded(folder / "recogniser.onnx")
    symbol_layer = list(int8.products(model))[-1]
    nodes_in_int8 = [*int8.widening_convolutions_as_products(model), symbol_layer]
    int8.quantise(model, nodes_in_int8, folder / _INT8_RECOGNISER)
