import random

import numpy as np
import pytest
from bank_images import jpeg
from PIL import Image, ImageDraw, ImageFont, ImageOps
from sklearn.datasets import load_sample_images

from memetag.models.bank.embedding import embed
from memetag.models.bank.packing import NAME, WIDTH, packed
from memetag.models.bank.signature import Signature, compare, hash_keys, mirrored, word_keys
from memetag.models.job import Job
from memetag.models.post import Content

WORDS = "we love our neighbours\nevery single day"
HASH, FAR = (random.Random(seed).randbytes(32).hex() for seed in range(2))
TURNED = f"{int(HASH, 16) ^ (2**70 - 1):064x}"
PICTURE, ELSEWHERE = map(embed, np.random.default_rng(0).normal(size=(2, 512)))


def signed(words=WORDS, pdq=FAR, embedding=PICTURE, **more):
    return Signature(words=words, pdq=pdq, embedding=embedding, **more)


@pytest.mark.parametrize(
    ("posted", "expected"),
    [
        (signed(), "copy"),
        (signed(pdq=None), "copy"),
        (signed(pdq=HASH, embedding=None), "copy"),
        (signed(pdq=mirrored(HASH), embedding=ELSEWHERE), "copy"),
        (signed(pdq=TURNED, embedding=ELSEWHERE), "near"),
        (signed(embedding=ELSEWHERE), "near"),
        (signed(embedding=None), "near"),
        (signed(embedding=PICTURE.replace(NAME, "other:")), "near"),
        (signed(pdq=None, embedding=None), "different"),
        (signed(f"{WORDS}\njust kidding"), "near"),
        (signed("", pdq=HASH), "near"),
        (signed("yab 9lpni2 y19v9", pdq=mirrored(HASH)), "near"),
        (signed("pffffft haahahha", pdq=HASH), "different"),
        (signed("", embedding=None), "different"),
        (signed(WORDS.replace("love", "hate"), pdq=HASH), "different"),
    ],
)
def test_the_rule(posted, expected):
    stored = Signature.model_validate_json(signed(pdq=HASH).model_dump_json())
    assert compare(stored, posted) == expected


@pytest.mark.parametrize("words", ["lol", "happy birthday", "memes.example.com", "stock " * 9])
def test_a_few_words_on_another_picture_are_another_meme(words):
    assert compare(signed(words, HASH), signed(words, embedding=ELSEWHERE)) == "different"
    assert compare(signed(words, HASH), signed(words)) == "copy"


def at(angle):
    return packed(np.int8([127 * np.cos(angle), 127 * np.sin(angle)] * (WIDTH // 2)).tobytes())


def test_leeway_admits_a_picture_that_is_a_little_less_alike():
    judged, posted = signed(WORDS, HASH, at(0)), signed(WORDS, FAR, at(np.arccos(0.73)))
    assert [compare(judged, posted, leeway=x) for x in (0, 0.05)] == ["near", "copy"]


@pytest.mark.parametrize(
    ("words", "pdq", "cosine", "expected"),
    [
        ("lol", FAR, 0.8, "near"),
        (WORDS, FAR, 0.8, "copy"),
        (WORDS, FAR, 0.7, "near"),
        (WORDS, TURNED, 0.6, "copy"),
        (f"{WORDS}\nbecause they always water the garden while anybody travels", FAR, 0.74, "copy"),
        (f"{WORDS}\nbecause they always water the garden while anybody travels", FAR, 0.7, "near"),
    ],
)
def test_the_less_else_agrees_the_nearer_the_embedding_must_be(words, pdq, cosine, expected):
    posted = signed(words, pdq, at(np.arccos(cosine)))
    assert compare(signed(words, HASH, at(0)), posted) == expected


def test_a_copy_shares_a_key_and_another_meme_none():
    meme = signed(pdq=HASH)
    framed = signed("Sam Porter\n" + WORDS.replace("neighbours", "neighbonrs").upper())
    other = signed("when the tests pass\non the first try")
    assert {*word_keys(meme)} & {*word_keys(framed)}
    assert {*hash_keys(meme)} & {*hash_keys(signed("", pdq=f"{int(HASH, 16) ^ 0x10101:064x}"))}
    assert not {*word_keys(meme), *hash_keys(meme)} & {*word_keys(other), *hash_keys(other)}


def captioned(photo, words):
    image = Image.fromarray(load_sample_images().images[photo])
    style = {"font": ImageFont.load_default(44), "stroke_width": 3, "stroke_fill": "black"}
    ImageDraw.Draw(image).text((320, 40), words.upper(), "white", anchor="ma", **style)
    return image


def test_the_real_models_tell_an_edit_from_another_picture_and_another_caption(pipeline):
    def signature(image):
        [outcome] = pipeline.assess([Job(content=Content(image=jpeg(image)))])
        return Signature.of(outcome.assessment)

    meme = captioned(0, WORDS)
    posts = {
        "border": ImageOps.expand(meme, 30, "black"),
        "crop": meme.crop((16, 10, 624, 417)),
        "mirror": ImageOps.mirror(meme),
        "another picture": captioned(1, WORDS),
        "another caption": captioned(0, WORDS.replace("love", "fear")),
    }
    blocked = signature(meme)
    found = [compare(blocked, signature(image)) for image in posts.values()]
    assert found == ["copy", "copy", "copy", "near", "different"]
