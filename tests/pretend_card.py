"""Enough of torch.cuda to run `runtime/gpu/cuda.py` on a CPU, called with torch's own signatures.

A graph replays the operators that it captured on the same tensors, and runs no Python of its
network, as a real one does. Streams are only told apart: nothing races on them.
"""

from contextlib import contextmanager, nullcontext
from functools import cache, partial
from types import SimpleNamespace
from unittest.mock import create_autospec

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        run = partial(operator, *arguments, **(options or {}))
        self.steps.append((run, result := run()))
        return result

    @torch.inference_mode()
    def replay(self):
        for run, result in self.steps:
            for old, new in zip(tree_leaves(result), tree_leaves(run()), strict=True):
                old.copy_(new)


class Card:
    def __init__(self, memory):
        self.memory, self.fraction, self.peak = memory, 1, 0
        self.captures, self.pools = 0, set()
        self.captured_on, self.run_on = set(), set()  # streams

    def use(self, size):
        if size > self.memory * self.fraction:
            raise torch.OutOfMemoryError
        self.peak = max(self.peak, size)

    @contextmanager
    def capture(self, graph, pool, stream, capture_error_mode):
        self.captures += 1
        self.captured_on.add(stream)
        self.pools.add(pool := pool or object())
        graph.pool = lambda: pool
        with graph:
            yield


def install(monkeypatch, memory):
    card = Card(memory)
    functions = {
        "current_device": lambda: 0,
        "get_device_properties": lambda _: SimpleNamespace(total_memory=memory),
        "set_per_process_memory_fraction": lambda share, _: setattr(card, "fraction", share),
        "reset_peak_memory_stats": lambda: setattr(card, "peak", 0),
        "memory_allocated": lambda: 0,
        "max_memory_allocated": lambda: card.peak,
        "synchronize": lambda: None,
        "stream": lambda stream: nullcontext(card.run_on.add(stream)),
        "graph": card.capture,
        "Event": lambda blocking: SimpleNamespace(record=lambda: None, synchronize=lambda: None),
    }
    for name, function in functions.items():
        checked = create_autospec(getattr(torch.cuda, name), side_effect=function)
        monkeypatch.setattr(torch.cuda, name, checked)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    for name in ("_stream", "_capture_stream"):
        monkeypatch.setattr(f"memetag.models.runtime.gpu.cuda.{name}", cache(object))
    monkeypatch.setattr("memetag.models.runtime.gpu.cuda._sleep_while_waiting", lambda _: None)
    monkeypatch.setattr(torch.Tensor, "cuda", torch.Tensor.clone)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    to = torch.Tensor.to  # from a card, it is always a copy
    monkeypatch.setattr(torch.Tensor, "to", lambda x, *a, **k: to(x, *a, **k | {"copy": True}))
    return card
