import numpy as np
import open_clip
import pytest
import torch
from pictures import card

from memetag.models.encoder import Encoder
from memetag.models.errors import SetupError
from memetag.models.tokens import Windows
from memetag.models.towers import load_tokenizer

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


def test_vectors_are_open_clips(encoder):
    clip, _, preprocess = open_clip.create_model_and_transforms(ARCHITECTURE, pretrained="openai")
    image, text = card(size=(448, 448)), "a photo of a sleeping cat"
    with torch.no_grad():
        picture = clip.eval().encode_image(preprocess(image)[None], normalize=True)[0]
        words = clip.encode_text(open_clip.get_tokenizer(ARCHITECTURE)(text), normalize=True)[0]
    assert encoder.image(np.asarray(image)) @ picture.numpy() > 0.97
    assert encoder.text(text)[0] @ words.numpy() > 0.99


@pytest.mark.parametrize("name", ["ViT-B-32", "ViT-B-32/nobody", "ViT-Z-1/openai"])
def test_an_unknown_encoder_is_named(runtime, name):
    with pytest.raises(SetupError, match="ViT-"):
        Encoder.load(name, runtime)
