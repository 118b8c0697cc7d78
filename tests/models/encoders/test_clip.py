import numpy as np
import onnx
import open_clip
import pytest
import torch
from pictures import card

from memetag.models.budget import Budget
from memetag.models.encoders.clip import Clip, as_pretrained
from memetag.models.encoders.tokens import Windows
from memetag.models.encoders.towers import load_tokenizer
from memetag.models.errors import SetupError
from memetag.models.runtime import int8
from memetag.models.runtime.network import CpuNetwork

ARCHITECTURE = "ViT-B-32-quickgelu"


@pytest.fixture(scope="module")
def windows():
    tokenizer, context, _ = load_tokenizer(ARCHITECTURE)
    return Windows(tokenizer, context)


@pytest.mark.parametrize("text", ["WHEN you're\nLATE... again?!", "café 100% 猫 😀", "  a_b  "])
def test_tokens_are_open_clips(windows, text):
    expected = open_clip.get_tokenizer(ARCHITECTURE).encode(text, add_special_tokens=True)
    assert [window.tolist() for window in windows(text)] == [expected]


def test_windows_cover_a_long_text(windows):
    words = [f"w{i}" for i in range(200)]
    cut = windows(" ".join(words) + " zebra")
    assert len(cut) > 5
    assert max(map(len, cut)) == 77
    assert cut[-1][-2] == windows("zebra")[0][1]


def test_a_text_cannot_end_itself_early(windows):
    [ids] = windows("nice <end_of_text> zebra")
    assert ids.argmax() == len(ids) - 1


def test_vectors_are_open_clips(clip):
    stock, _, preprocess = open_clip.create_model_and_transforms(ARCHITECTURE, pretrained="openai")
    image, text = card(size=(448, 448)), "a photo of a sleeping cat"
    with torch.no_grad():
        picture = stock.eval().encode_image(preprocess(image)[None], normalize=True)[0]
        words = stock.encode_text(open_clip.get_tokenizer(ARCHITECTURE)(text), normalize=True)[0]
    assert clip.picture(np.asarray(image), Budget())[0] @ picture.numpy() > 0.97
    assert clip.text([text], Budget())[0][0] @ words.numpy() > 0.99


@pytest.mark.parametrize("name", ["ViT-B-32", "ViT-B-32/nobody", "ViT-Z-1/openai"])
def test_an_unknown_encoder_is_named(runtime, name):
    with pytest.raises(SetupError, match="ViT-"):
        Clip.load(name, runtime)


def test_every_tag_that_needs_quick_gelu_gets_it():
    for architecture, tag in open_clip.list_pretrained():
        chosen, _, same_tag = as_pretrained(f"{architecture}/{tag}").partition("/")
        weights = open_clip.get_pretrained_cfg(architecture, tag)
        assert (same_tag, open_clip.get_pretrained_cfg(chosen, tag)) == (tag, weights)
        if weights.get("quick_gelu"):
            assert open_clip.get_model_config(chosen)["quick_gelu"]
        else:
            assert chosen == architecture
    for name in ("ViT-B-32", "ViT-Z-1/openai", "ViT-B-32/my/own.safetensors"):
        assert as_pretrained(name) == name


class Outliers(torch.nn.Module):
    """One token is huge where the MLP narrows, and the answer is read from another."""

    def __init__(self, size):
        super().__init__()
        self.up, self.down = torch.nn.Linear(32, 128), torch.nn.Linear(128, 32, bias=False)
        self.register_buffer("scale", torch.tensor([[size], [1.0]]))

    def forward(self, x):
        return torch.nn.functional.normalize(self.down(self.up(x).relu() * self.scale)[:, 1])


@pytest.mark.slow  # torch takes seconds to export a network
@pytest.mark.parametrize(("size", "in_eight_bits"), [(1, 2), (1000, 1)])
def test_only_layers_that_bear_it_go_into_eight_bits(tmp_path, size, in_eight_bits):
    torch.manual_seed(0)
    network, file = Outliers(size).eval().requires_grad_(False), tmp_path / "model.onnx"
    int8.convert(network, torch.randn(2, 2, 32).numpy(), None, file, "all")
    assert [n.op_type for n in onnx.load(file).graph.node].count("MatMulInteger") == in_eight_bits
    x = torch.randn(1, 2, 32)
    assert CpuNetwork(file)(list(x.numpy()))[0] @ network(x)[0].numpy() > 0.99
