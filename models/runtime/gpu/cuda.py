"""The only code that needs a card: batches that are captured once as CUDA graphs, and replayed.

All of a process's graphs run in turn on one stream, and each output is copied before the next one
starts. So they share one pool of working memory, which is about as large as the largest needs.
"""

import ctypes
import gc
import threading
from collections.abc import Callable
from functools import partial
from weakref import WeakSet

import torch
from torch import Tensor

from memetag.models.runtime.once import once

# While a graph is captured, no other thread may capture one or wait for the whole card.
CAPTURE_LOCK = threading.Lock()

# Of a process's memory, for one batch. The rest is for weights, a second bundle and rare shapes.
_WORKING_SHARE = 0.25
_BLOCKING_SYNC = 4  # CU_CTX_SCHED_BLOCKING_SYNC

_stream = once(torch.cuda.Stream)
# Nothing ever runs on this one. When any thread drops an output, torch records an event on the
# stream that filled it, which would break a capture there. And when a graph is dropped, some
# versions of torch free the workspace that cuBLAS has used on the stream of its capture.
_capture_stream = once(torch.cuda.Stream)
_stream_lock = threading.Lock()
_graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()


class CudaGraphs:
    """Of one network. They read from the card's copy of its buffers, which are on the host."""

    def __init__(
        self, forward: Callable[..., Tensor], buffers: list[Tensor], processes: int
    ) -> None:
        with CAPTURE_LOCK:  # a dropped network's graphs must not be destroyed during a capture
            gc.collect()
        card = torch.cuda.current_device()
        _sleep_while_waiting(card)
        torch.cuda.set_per_process_memory_fraction(1 / processes, card)
        total = torch.cuda.get_device_properties(card).total_memory
        self._allowed = total / processes * _WORKING_SHARE
        self._forward = forward
        self._buffers = [buffer.cuda() for buffer in buffers]

    def prepare(self, staged: list[Tensor]) -> Callable[[int], Tensor]:
        """`staged` has a view of the start of each buffer. Raises OutOfMemoryError."""
        given = [b[: x.numel()].view(x.shape) for b, x in zip(self._buffers, staged, strict=True)]
        graph = torch.cuda.CUDAGraph()
        with CAPTURE_LOCK, _stream_lock:
            torch.cuda.synchronize()  # the weights came on another stream
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            with torch.cuda.stream(_stream()):
                self._forward(*given)  # cuDNN and cuBLAS set themselves up as they first run it
            if len(given[0]) > 1 and torch.cuda.max_memory_allocated() - before > self._allowed:
                raise torch.OutOfMemoryError
            other = next(iter(_graphs), None)
            pool = other.pool() if other else None
            with torch.cuda.graph(graph, pool, _capture_stream(), "thread_local"):
                found = self._forward(*given)
            _graphs.add(graph)
        return partial(_replay, graph, staged, given, found)


def _sleep_while_waiting(card: int) -> None:
    """By default, a copy from the card keeps a core busy until it comes. torch has no setting."""
    ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxSetFlags_v2(card, _BLOCKING_SYNC)


def _replay(
    graph: torch.cuda.CUDAGraph, staged: list[Tensor], given: list[Tensor], found: Tensor, rows: int
) -> Tensor:
    # An event, since the stream may go on to other networks' batches.
    done = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
    with _stream_lock, torch.cuda.stream(_stream()):
        for there, here in zip(given, staged, strict=True):
            there[:rows].copy_(here[:rows], non_blocking=True)
        graph.replay()
        output = found[:rows].to("cpu", non_blocking=True)  # torch pins the memory, and reuses it
        done.record()
    done.synchronize()
    return output
