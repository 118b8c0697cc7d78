"""The batched torch path, which is the GPU's, against the plain one. CI runs it on the CPU."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from threading import Event

import numpy as np
import onnx
import open_clip
import pretend_card
import pytest
import torch
from pictures import CAPTION, card, encode, scene, write_on
from PIL import Image
from safetensors.numpy import load
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode

from memetag.models.budget import Budget
from memetag.models.bundles.bundle import Bundle
from memetag.models.detectors.batched import batched_head
from memetag.models.detectors.gate import siamese
from memetag.models.detectors.layers import unit
from memetag.models.detectors.memetag import memetag
from memetag.models.encoders.batched_text import batched_layers
from memetag.models.encoders.clip import Clip
from memetag.models.encoders.text_model import TextModel, TextModelSpec
from memetag.models.images import large_jpegs
from memetag.models.images.decoding import pictures
from memetag.models.images.large_jpegs import decoder_on
from memetag.models.job import Stopwatch
from memetag.models.ocr.lines import LastFrame
from memetag.models.ocr.networks import OcrNetworks
from memetag.models.ocr.reader import Ocr
from memetag.models.runtime.batcher import Batcher
from memetag.models.runtime.gpu.batched import BatchedNetwork
from memetag.models.runtime.gpu.onnx_in_torch import TorchGraph
from memetag.models.runtime.network import CpuNetwork

needs_a_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_a_card])]


@pytest.fixture(params=DEVICES)
def batched(request, runtime):
    return replace(runtime, device=request.param, batched=True, half=request.param == "cuda")


def test_ocr_reads_the_same_in_torch(batched):
    ocr = Ocr(OcrNetworks.load(batched))
    cards = [np.asarray(card().rotate(degrees)) for degrees in (0, 180, 0)]
    with ThreadPoolExecutor(2) as pool:
        texts = list(pool.map(lambda p: ocr.read(p, Budget(), LastFrame(), Stopwatch()), cards))
    assert texts == [CAPTION] * 3


def test_an_encoder_gives_open_clips_vectors_again_and_again(batched, tmp_path):
    """On random weights, so that it needs no network."""
    torch.manual_seed(0)
    clip = open_clip.create_model("ViT-S-32-alt").eval().requires_grad_(False)
    save_file(clip.state_dict(), tmp_path / "clip.safetensors")
    encoder = Clip.load(f"ViT-S-32-alt/{tmp_path / 'clip.safetensors'}", batched)
    preprocess = open_clip.image_transform(224, is_train=False)
    for seed in range(2):
        image, text = scene((224, 224), seed), "picture number one " * (9 - 8 * seed)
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


def test_the_text_model_gives_the_same_vectors_in_a_padded_batch(batched, runtime):
    bundle = Bundle.open()
    spec = TextModelSpec(**bundle.manifest.detectors[0].options["text_model"])
    plain = TextModel.load(spec, bundle.files, runtime).windows
    in_half = TextModel.load(spec, bundle.files, replace(batched, half=True)).windows
    texts = [ids for text in ("no", CAPTION * 3, "ça va bien ?") for ids in plain.tokenise(text)]
    ours, theirs = (torch.tensor(np.array(e.network(texts))) for e in (in_half, plain))
    assert torch.cosine_similarity(ours, theirs).min() > 0.999
    assert not torch.equal(ours, theirs)
    assert np.allclose(in_half.network(texts[:1])[0], ours[0], atol=0.01)  # over another's padding
    assert in_half.fingerprint != plain.fingerprint


def test_layers_of_another_kind_stay_on_the_cpu(batched, caplog):
    layers = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 17]>
        mean (float[1, n, 4] x) => (float[1, 4] y) { y = ReduceMean <axes = [1], keepdims = 0> (x) }
        """
    ).SerializeToString()
    text = np.eye(4, dtype=np.float32)
    assert batched_layers(layers, 8, text, batched) is None
    assert "stays on the CPU" in caplog.text


def exact_file(runtime, role):
    files = runtime.cache_dir.glob(f"converted/ocr-*/{role}.onnx")
    return max(files, key=lambda file: file.stat().st_mtime)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize(
    ("role", "size", "padded"),
    [
        ("detector", (160, 64), (96, 224)),
        ("recogniser", (152, 48), (48, 256)),
        ("recogniser", (120, 32), (32, 256)),
        ("classifier", (192, 48), (48, 192)),
    ],
)
def test_noise_in_the_padding_changes_nothing(runtime, ocr, role, size, padded, half):
    """The last symbol's id, a space's, is far above what half precision can count."""
    picture = np.asarray(card("me on it", (200, 48), font=36).resize(size))
    [exact] = CpuNetwork(exact_file(runtime, role))([picture])
    batch = np.random.default_rng(0).integers(0, 256, (1, *padded, 3), np.uint8)
    batch[0, : size[1], : size[0]] = picture
    graph = TorchGraph(exact_file(runtime, role), "cpu", torch.half if half else torch.float)
    [found] = graph(torch.from_numpy(batch), torch.tensor([picture.shape])).float().numpy()
    assert np.abs(found[*map(slice, exact.shape)] - exact).max() < (0.05 if half else 1e-4)
    assert exact.max() > (2048 if role == "recogniser" else 0.5)


def test_waiting_inputs_of_one_shape_run_together_and_fail_together():
    batches, started, release = [], Event(), Event()

    def shout(words):
        batches.append(sorted(words))
        started.set()
        release.wait()
        return [word.upper() for word in words if word != "bad"]

    batcher = Batcher(shout, len, 8)
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(batcher, ["a"])]
        started.wait()
        calls += [pool.submit(batcher, x) for x in (["bb", "c", "dd"], ["ee"], ["bad", "f"])]
        while len(batcher._waiting) < 3:
            pass
        release.set()
    assert [call.result() for call in calls[:3]] == [["A"], ["BB", "C", "DD"], ["EE"]]
    assert isinstance(calls[3].exception(), ValueError)
    assert sorted(batches) == [["a"], ["bad"], ["bb", "dd", "ee"], ["c", "f"]]


def test_a_caller_that_is_interrupted_leaves_the_others_inputs_to_them():
    batches, release = [], Event()

    def shout(words):
        batches.append(words)
        release.wait()
        if len(batches) == 2:
            raise KeyboardInterrupt
        return [word.upper() for word in words]

    batcher = Batcher(shout, len, 8)
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(batcher, ["a"])]
        while not batches:
            pass
        calls += [pool.submit(batcher, [word]) for word in "bc"]
        while len(batcher._waiting) < 2:
            pass
        release.set()
    answers = {word: c.exception() or c.result() for word, c in zip("abc", calls, strict=True)}
    assert sum(answer == [word.upper()] for word, answer in answers.items()) == 2


@pytest.mark.parametrize("kind", ["gate", "memetag"])
def test_a_head_gives_the_same_in_a_graph(kind, batched, monkeypatch):
    bundle = Bundle.open()
    [spec] = [each for each in bundle.manifest.detectors if each.kind == kind]
    weights = {k: v.astype("f4") for k, v in load(bundle.files[spec.files[0]]).items()}
    forward = siamese if kind == "gate" else partial(memetag, tasks=len(spec.options["tasks"]))
    widths = spec.options["width"], spec.options["text_width"]
    if batched.device == "cpu":
        pretend_card.install(monkeypatch, memory=1)
        monkeypatch.setattr(torch, "as_tensor", lambda x, device: torch.from_numpy(x))
    head = batched_head(forward, weights, widths, replace(batched, device="cuda"))
    for rows in (70, 1):
        given = [unit(np.random.default_rng(rows).random((rows, n), "f4")) for n in widths]
        for ours, theirs in zip(head(*given), forward(weights, *given), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-3, strict=True)


def total(batch, sizes):
    inside = torch.arange(batch.shape[1], device=batch.device) < sizes
    return (batch * inside).sum(dim=1, keepdim=True)


def many_sums_are_right(networks):
    """Some inputs are longer than any fixed shape, and some calls than any batch."""

    def call(i):
        inputs = [np.full(1 + (i + j) % 7, i + j, np.float32) for j in range(1 + i % 19)]
        return np.concatenate(networks[i % 2](inputs)).tolist() == [x.sum() for x in inputs]

    with ThreadPoolExecutor(6) as pool:
        return all(pool.map(call, range(200)))


def test_inputs_from_many_threads_each_get_their_own_answer(batched):
    shapes = {(2,): 8, (6,): 4}
    assert many_sums_are_right([BatchedNetwork(total, batched, shapes, torch.float) for _ in "ab"])


def test_graphs_are_captured_at_load_within_a_share_of_the_card(runtime, monkeypatch):
    card = pretend_card.install(monkeypatch, memory=8 * 4 * 1000)

    def costly(batch, sizes):
        card.use(100 * batch.numel())
        return total(batch, sizes)

    shared = replace(runtime, device="cuda", batched=True, processes=8)
    networks = [BatchedNetwork(costly, shared, {(2,): 16, (7,): 4}, torch.float) for _ in "ab"]
    assert [len(batch.inputs) for batch in networks[0]._batches[2,]] == [4, 2, 1]
    assert (card.fraction, card.captures, len(card.pools)) == (1 / 8, 2 * (3 + 1), 1)
    assert many_sums_are_right(networks)
    assert card.captures == 8
    assert len(card.captured_on) == len(card.run_on - card.captured_on) == len(card.run_on) == 1
    with pytest.raises(torch.OutOfMemoryError, match="no room"):
        BatchedNetwork(costly, shared, {(41,): 2}, torch.float)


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
    graph = TorchGraph(exact_file(runtime, role), "meta", torch.half)
    height = 48 if role == "classifier" else 32
    pixels = torch.zeros(2, height, 192, 3, dtype=torch.uint8, device="meta")
    with Copies() as copies:
        assert len(graph(pixels, torch.ones(2, 3, dtype=torch.int32, device="meta"))) == 2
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


def test_a_torchcodec_that_does_not_load_leaves_jpegs_to_the_host(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "torchcodec.decoders", None)
    monkeypatch.setattr(large_jpegs, "_torchcodec", cache(large_jpegs._torchcodec.__wrapped__))
    assert [decoder_on("cpu")(encode(card(), "JPEG"), 2) for _ in range(2)] == [None, None]
    assert caplog.text.count("torchcodec fails") == 1


def test_symbols_beyond_ascii_are_read_as_by_the_exact_recogniser(runtime):
    strip = np.asarray(card("20° ± 5 © plain", (360, 48), font=36))
    readings = []
    for batched in (False, True):
        networks = OcrNetworks.load(replace(runtime, batched=batched))
        [steps] = networks.recogniser([strip])
        symbols = (networks.symbols[int(i)] for i, _ in groupby(steps[:, 0]))
        readings.append("".join(symbols).replace(" ", ""))
    assert readings == ["20°±5©plain"] * 2
