"""The batched torch path, which is the GPU's, against the plain one. CI runs it on the CPU."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import groupby
from threading import Event

import numpy as np
import open_clip
import pytest
import torch
from pictures import CAPTION, card, encode, scene, write_on
from PIL import Image
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode

from memetag.models.budget import Budget
from memetag.models.encoders.clip import Clip
from memetag.models.images.decoding import pictures
from memetag.models.images.large_jpegs import decoder_on
from memetag.models.job import Stopwatch
from memetag.models.ocr.lines import LastFrame
from memetag.models.ocr.networks import OcrNetworks
from memetag.models.ocr.reader import Ocr
from memetag.models.runtime.gpu.batched import BatchedNetwork
from memetag.models.runtime.gpu.onnx_in_torch import TorchGraph

needs_a_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_a_card])]


@pytest.fixture(params=DEVICES)
def batched(request, runtime):
    return replace(runtime, device=request.param, batched=True)


def test_ocr_reads_the_same_in_torch(batched):
    ocr = Ocr(OcrNetworks.load(batched))
    cards = [np.asarray(card().rotate(degrees)) for degrees in (0, 180, 0, 0, 0)]
    with ThreadPoolExecutor(2) as pool:
        texts = list(pool.map(lambda p: ocr.read(p, Budget(), LastFrame(), Stopwatch()), cards))
    assert texts == [CAPTION] * 5


def test_an_encoder_gives_open_clips_vectors_again_and_again(batched, tmp_path):
    """On random weights, so that it needs no network. On a card, later calls are graphs."""
    torch.manual_seed(0)
    clip = open_clip.create_model("ViT-S-32-alt").eval().requires_grad_(False)
    save_file(clip.state_dict(), tmp_path / "clip.safetensors")
    encoder = Clip.load(f"ViT-S-32-alt/{tmp_path / 'clip.safetensors'}", batched)
    preprocess = open_clip.image_transform(224, is_train=False)
    for seed in range(5):
        image, text = scene((224, 224), seed), f"picture number {seed}"
        picture = clip.encode_image(preprocess(image)[None], normalize=True)[0]
        words = clip.encode_text(open_clip.get_tokenizer("ViT-S-32-alt")(text), normalize=True)[0]
        assert np.abs(encoder.picture(np.asarray(image), Budget()) - picture.numpy()).max() < 0.005
        assert np.abs(encoder.text([text], Budget())[0] - words.numpy()).max() < 0.005


def test_the_default_encoder_agrees_in_torch(runtime, clip):
    exact = Clip.load(clip.name, replace(runtime, batched=True))
    [ours], [theirs] = (each.picture(np.asarray(card()), Budget()) for each in (clip, exact))
    assert ours @ theirs > 0.97
    [ours], [theirs] = (each.text([CAPTION * 12], Budget()) for each in (clip, exact))
    assert (ours * theirs).sum(axis=1).min() > 0.99
    assert len({e.fingerprint for each in (clip, exact) for e in (each.picture, each.text)}) == 4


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


def fits(count, device):
    def forward(batch):
        if len(batch) > count:
            raise torch.OutOfMemoryError
        return batch + 1

    return BatchedNetwork(forward, device, 64)


@pytest.mark.parametrize("device", DEVICES)
def test_out_of_memory_splits_the_batch(device):
    outputs = fits(2, device)([np.array([i]) for i in range(7)])
    assert np.concatenate(outputs).tolist() == [1, 2, 3, 4, 5, 6, 7]


def test_out_of_memory_on_one_input_is_raised():
    with pytest.raises(torch.OutOfMemoryError):
        fits(0, "cpu")([np.zeros(1), np.zeros(1)])


@pytest.mark.parametrize("device", DEVICES)
def test_recurring_shapes_from_many_threads_each_get_their_own_answer(device):
    """On a card, these are captured as graphs while the other network runs."""
    sizes = set()

    def negate(batch):
        sizes.add(len(batch))
        return -batch

    networks = [BatchedNetwork(negate, device, 8) for _ in range(2)]

    def call(i):
        inputs = [np.full(1 + i % 3, i + j / 8, np.float32) for j in range(1 + i % 7)]
        return np.array_equal(networks[i % 2](inputs), -np.array(inputs))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(call, range(300)))
    assert sizes <= {1, 2, 4, 8}


class Copies(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        given = [x for x in arguments if isinstance(x, torch.Tensor) and x.ndim]
        if isinstance(result, torch.Tensor):
            self.count += any(x.device != result.device for x in given)
        return result


@pytest.mark.parametrize("role", ["detector", "recogniser", "classifier"])
def test_ocr_networks_never_cross_between_host_and_device(runtime, ocr, role):
    """A CUDA graph cannot hold that. The meta device has no values, so reading one raises."""
    files = runtime.cache_dir.glob(f"converted/ocr-*/{role}.onnx")
    graph = TorchGraph(max(files, key=lambda file: file.stat().st_mtime), "meta")
    height = 48 if role == "classifier" else 32
    pixels = torch.zeros(2, height, 192, 3, dtype=torch.uint8, device="meta")
    with Copies() as copies:
        assert len(graph(pixels)) == 2
    assert copies.count == 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("orientation", [1, 6])
def test_a_large_jpeg_is_the_same_picture_from_the_device(device, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode(write_on(scene((4000, 3000)), CAPTION, (900, 700), 90), "JPEG", exif=exif)
    decoded = []

    def decoder(*arguments):
        decoded.append(decoder_on(device)(*arguments))
        return decoded[0]

    [plain], [batched] = pictures(data), pictures(data, decoder)
    assert decoded[0].shape == (1500, 2000, 3)
    assert np.abs(plain.astype(int) - batched).mean() < 2


@pytest.mark.parametrize("device", DEVICES)
def test_a_jpeg_that_the_device_refuses_is_left_to_the_host(device):
    assert decoder_on(device)(b"\xff\xd8 no picture", 2) is None


def test_symbols_beyond_ascii_are_read_as_by_the_exact_recogniser(runtime):
    strip = np.asarray(card("20° ± 5 © plain", (360, 48), font=36))
    readings = []
    for batched in (False, True):
        networks = OcrNetworks.load(replace(runtime, batched=batched))
        [steps] = networks.recogniser([strip])
        symbols = (networks.symbols[int(i)] for i, _ in groupby(steps[:, 0]))
        readings.append("".join(symbols).replace(" ", ""))
    assert readings == ["20°±5©plain"] * 2
