"""The batched path with no card: its networks run once on the CPU, and are replayed after that."""

import itertools
import time
import zlib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from memetag.models import job, proof
from memetag.models.encoders.passages import Passages
from memetag.models.encoders.spelling import plain
from memetag.models.pipeline import Pipeline
from memetag.models.runtime import device
from memetag.models.runtime.gpu.batched import BatchedNetwork

_SAMPLED = {1: np.s_[:], 2: np.s_[:, :8], 3: np.s_[::4, ::8]}  # by the axes of an input
_FORGET_EVERY = 20  # memes


def _key(network: object, x: np.ndarray) -> str:
    return f"{network} {x.shape} {zlib.crc32(np.ascontiguousarray(x[_SAMPLED[x.ndim]]))}"


def _batch_keys(network: BatchedNetwork, staged: list[torch.Tensor], rows: int) -> list[str]:
    inputs, sizes = (x.numpy() for x in staged)
    own = (inputs[row, *map(slice, size)] for row, size in enumerate(sizes[:rows].tolist()))
    return [_key(len(network._buffers[0]), x) for x in own]


def _as_with_a_card() -> None:
    choose = device.Runtime.choose
    device._has_a_driver = device._torch_sees_a_card = lambda: True
    device.Runtime.choose = lambda settings: replace(choose(settings), device="cpu", half=False)
    proof._fault = lambda *_: None
    torch.set_num_threads(1)


def record() -> dict[str, np.ndarray]:
    """What this process's networks give from now on is added to the dict."""
    outputs, prepare = {}, BatchedNetwork._without_a_graph

    def recorded(network, staged):
        def run(rows):
            keys, found = _batch_keys(network, staged, rows), prepare(network, staged)(rows)
            # An input's first output stands, since it may be another network's input.
            return torch.from_numpy(np.stack([*map(outputs.setdefault, keys, found.numpy())]))

        return run

    _as_with_a_card()
    BatchedNetwork._without_a_graph = recorded
    return outputs


def replay(file: Path) -> None:
    """An input that was not recorded raises KeyError. Stages are timed in CPU seconds."""
    outputs, assess, memes = dict(np.load(file)), Pipeline._assess, itertools.count()

    def replayed(network, staged):
        def run(rows):
            found = [outputs[key] for key in _batch_keys(network, staged, rows)]
            return torch.from_numpy(np.stack(found) if rows > 1 else found[0][None])

        return run

    def as_if_new(*arguments):
        if next(memes) % _FORGET_EVERY == 0:
            plain.cache_clear()  # or a meme's second round would find its words spelled
            Passages.windows.cache_clear()
        return assess(*arguments)

    _as_with_a_card()
    BatchedNetwork._without_a_graph = replayed
    Pipeline._assess = as_if_new
    job.time = SimpleNamespace(perf_counter=time.thread_time)
