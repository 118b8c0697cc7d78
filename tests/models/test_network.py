"""The batched torch path, which is the GPU's, against the plain one. CI runs it on the CPU."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Event

import numpy as np
import pytest
import torch
from pictures import CAPTION, card

from memetag.models.encoder import Encoder
from memetag.models.last_frame import LastFrame
from memetag.models.network import BatchedNetwork
from memetag.models.ocr import Budget, Ocr
from memetag.models.ocr_networks import OcrNetworks
from memetag.models.stopwatch import Stopwatch

needs_a_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_a_card])]


@pytest.fixture(params=DEVICES)
def batched(request, runtime):
    return replace(runtime, device=request.param, batched=True)


def test_ocr_reads_the_same_in_torch(batched):
    ocr = Ocr(OcrNetworks.load(batched))
    pictures = [np.asarray(card().rotate(degrees)) for degrees in (0, 180, 0)]
    with ThreadPoolExecutor(3) as pool:
        texts = list(pool.map(lambda p: ocr.read(p, Budget(), LastFrame(), Stopwatch()), pictures))
    assert texts == [CAPTION] * 3


def test_encoder_agrees_in_torch(batched, encoder):
    exact = Encoder.load("ViT-B-32-quickgelu/openai", batched)
    picture = np.asarray(card())
    assert exact.image(picture) @ encoder.image(picture) > 0.97
    assert (exact.text(CAPTION * 12) * encoder.text(CAPTION * 12)).sum(axis=1).min() > 0.99
    assert exact.fingerprint != encoder.fingerprint


def test_waiting_inputs_of_one_shape_run_together():
    shapes, started, release = [], Event(), Event()

    def double(batch):
        shapes.append(tuple(batch.shape))
        started.set()
        release.wait()
        return 2 * batch

    network = BatchedNetwork(double, "cpu", 8)
    inputs = [np.full(size, i, np.float32) for i, size in enumerate([2, 2, 3, 2])]
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(network, inputs[:1])]
        started.wait()
        calls += [pool.submit(network, [x]) for x in inputs[1:]]
        while network._waiting.qsize() < 3:
            pass
        release.set()
    assert [call.result()[0].tolist() for call in calls] == [(2 * x).tolist() for x in inputs]
    assert sorted(shapes) == [(1, 2), (1, 3), (2, 2)]


def fits(count):
    def forward(batch):
        if len(batch) > count:
            raise torch.OutOfMemoryError
        return batch + 1

    return BatchedNetwork(forward, "cpu", 64)


def test_out_of_memory_splits_the_batch():
    outputs = fits(2)([np.array([i]) for i in range(7)])
    assert np.concatenate(outputs).tolist() == [1, 2, 3, 4, 5, 6, 7]


def test_out_of_memory_on_one_input_is_raised():
    with pytest.raises(torch.OutOfMemoryError):
        fits(0)([np.zeros(1), np.zeros(1)])
