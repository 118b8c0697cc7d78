"""The text model on a card: a bundle's 8-bit layers, rebuilt in torch for padded batches.

The ONNX file takes one text, with no mask, and scales its activations over all that it is given.
Here its weights are taken out of 8 bits, and the activations never go into them.
"""

import logging
import math

import numpy as np
import onnx
import torch
from onnx import NodeProto
from onnx.helper import get_node_attr_value, make_empty_tensor_value_info
from onnx.numpy_helper import to_array
from torch import Tensor, nn
from torch.nn import functional

from memetag.models.runtime.device import Runtime
from memetag.models.runtime.gpu.batched import BatchedNetwork, Shape, precision
from memetag.models.runtime.network import Array, CpuNetwork, Network

log = logging.getLogger(__name__)

_TOKENS_IN_A_BATCH = 4096
_FAITHFUL = 0.98  # the cosine between the rebuilt layers' vector and the file's


def batched_layers(layers: bytes, window: int, example: Array, runtime: Runtime) -> Network | None:
    """`example` is a text's embeddings. None if the layers are not laid out as BERT's are."""
    plain, width = CpuNetwork(layers), example.shape[1]
    try:
        bert = _Bert(_Graph(layers), window, width).requires_grad_(False)
        [ours] = bert(torch.from_numpy(example[None]), torch.tensor([example.shape]))
        cosine = functional.cosine_similarity(ours, torch.from_numpy(plain([example])[0]), dim=0)
    except (LookupError, ValueError, RuntimeError):
        cosine = torch.zeros(())
    if not cosine >= _FAITHFUL:
        log.warning("The text model stays on the CPU: its layers are not laid out as BERT's are.")
        return None
    lengths = (math.ceil(window / share) for share in (1, 2, 4))
    shapes: dict[Shape, int] = {(n, width): max(1, _TOKENS_IN_A_BATCH // n) for n in lengths}
    bert.to(runtime.device, precision(runtime))
    return BatchedNetwork(bert, runtime, shapes, torch.float16)  # as the table of embeddings is


class _Graph:
    """Finds weights by how values flow, since the exporter keeps neither names nor order."""

    def __init__(self, layers: bytes) -> None:
        self._model = onnx.load_from_string(layers)
        graph = self._model.graph
        self._weights = {weight.name: weight for weight in graph.initializer}
        self._makers: dict[str, NodeProto] = {
            name: node for node in graph.node for name in node.output
        }
        self._readers = {name: node for node in graph.node for name in node.input}

    def every(self, operator: str) -> list[NodeProto]:
        return [node for node in self._model.graph.node if node.op_type == operator]

    def before(self, name: str, operator: str) -> NodeProto:
        """The nearest such node, by way of first inputs."""
        while (node := self._makers[name]).op_type != operator:
            name = node.input[0]
        return node

    def after(self, node: NodeProto, operator: str) -> NodeProto:
        while (node := self._readers[node.output[0]]).op_type != operator:
            pass
        return node

    def weight(self, name: str) -> Tensor:
        return torch.from_numpy(to_array(self._weights[name]).astype(np.float32))

    def linear(self, *names: str) -> nn.Linear:
        """The products that lead to these values, side by side."""
        weights, biases = [], []
        for name in names:
            product = self.before(name, "MatMulInteger")
            scale = self.weight(self._makers[self.after(product, "Mul").input[1]].input[1])
            weights.append((self.weight(product.input[1]) - self.weight(product.input[3])) * scale)
            biases.append(self.weight(self.after(product, "Add").input[1]))
        weight = torch.cat(weights, dim=1).T.contiguous()
        layer = nn.Linear(weight.shape[1], len(weight), device="meta")
        layer.load_state_dict({"weight": weight, "bias": torch.cat(biases)}, assign=True)
        return layer

    def norm(self, node: NodeProto) -> nn.LayerNorm:
        weight, bias = map(self.weight, node.input[1:])
        layer = nn.LayerNorm(len(weight), get_node_attr_value(node, "epsilon"))
        layer.load_state_dict({"weight": weight, "bias": bias})
        return layer

    def value(self, name: str, embeddings: Array) -> Tensor:
        """What the file computes under that name."""
        del self._model.graph.output[:]
        self._model.graph.output.append(make_empty_tensor_value_info(name))
        return torch.from_numpy(CpuNetwork(self._model.SerializeToString())([embeddings])[0])


class _Block(nn.Module):
    def __init__(
        self, graph: _Graph, softmax: NodeProto, gelu: NodeProto, *norms: NodeProto
    ) -> None:
        super().__init__()
        query, key = graph.before(softmax.input[0], "MatMul").input
        value = graph.after(softmax, "MatMul").input[1]
        self.head_width = int(graph.weight(graph.before(query, "Reshape").input[1])[-1])
        self.queries_keys_values = graph.linear(query, key, value)
        self.merge, self.narrow = (graph.linear(norm.input[0]) for norm in norms)
        self.widen = graph.linear(gelu.input[0])
        self.first_norm, self.second_norm = map(graph.norm, norms)

    def forward(self, x: Tensor, visible: Tensor) -> Tensor:  # (batch, tokens, width)
        heads = self.queries_keys_values(x).unflatten(2, (3, -1, self.head_width))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        seen = functional.scaled_dot_product_attention(query, key, value, visible)
        x = self.first_norm(x + self.merge(seen.transpose(1, 2).flatten(2)))
        output: Tensor = self.second_norm(x + self.narrow(functional.gelu(self.widen(x))))
        return output


class _Bert(nn.Module):
    positions: Tensor

    def __init__(self, graph: _Graph, window: int, width: int) -> None:
        super().__init__()
        first, *norms = graph.every("LayerNormalization")
        self.norm = graph.norm(first)
        blocks = zip(
            graph.every("Softmax"), graph.every("Gelu"), norms[::2], norms[1::2], strict=True
        )
        self.blocks = nn.ModuleList(_Block(graph, *nodes) for nodes in blocks)
        nothing = np.zeros((window, width), np.float32)
        self.register_buffer("positions", graph.value(first.input[0], nothing))

    def forward(self, embeddings: Tensor, sizes: Tensor) -> Tensor:  # -> (batch, width)
        tokens, lengths = embeddings.shape[1], sizes[:, :1]
        inside = torch.arange(tokens, device=sizes.device) < lengths
        x = self.norm(embeddings.to(self.positions.dtype) + self.positions[:tokens])
        visible = inside[:, None, None].to(x.dtype).log()  # 0, and minus infinity for padding
        for block in self.blocks:
            x = block(x, visible)
        mean: Tensor = (x.float() * inside[..., None]).sum(dim=1) / lengths
        return mean
