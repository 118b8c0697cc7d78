"""The small recogniser reads plain words, and PP-OCR gets whatever it doubts."""

from importlib.resources import files

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from memetag.models.ocr.first_reader import OTHER, SYMBOLS, FirstReader, doubted
from memetag.models.ocr.lines import STEP, padded
from memetag.models.ocr.networks import OcrNetworks
from memetag.models.ocr.spelling import spell
from memetag.models.runtime.network import CpuNetwork

LINE = "we all went down to the {} and then we came home again"


def strip(text):
    text = text.replace(" ", "  ")  # the font's own spaces are narrow
    font = ImageFont.load_default(24)
    image = Image.new("RGB", (round(font.getlength(text)) + 16, 32), "white")
    ImageDraw.Draw(image).text((8, 16), text, "black", font, "lm")
    return padded(np.asarray(image), STEP)


@pytest.fixture(scope="module")
def networks(runtime):
    return OcrNetworks.load(runtime)


@pytest.fixture(scope="module")
def own():
    return CpuNetwork((files("memetag.models.ocr") / "weights/first_reader.onnx").read_bytes())


def read(networks, own, pixels):
    """The words, and the share of the strip that PP-OCR was given."""
    given = []

    def recogniser(strips):
        given.extend(x.shape[1] for x in strips)
        return networks.recogniser(strips)

    steps = FirstReader(own, recogniser, networks.symbols)([pixels])
    return spell(steps, networks.symbols)[0], sum(given) / pixels.shape[1]


def test_plain_words_need_no_second_reading(networks, own):
    text = LINE.format("river")
    assert read(networks, own, strip(text)) == (text, 0)


@pytest.mark.parametrize("word", [0, 6, 12], ids=["first", "middle", "last"])
def test_a_doubted_word_is_read_again_and_keeps_its_place(networks, own, word):
    text = LINE.format("river")

    def unsure(strips):
        [chances] = own(strips)
        best = chances.argmax(axis=1)
        space = best == SYMBOLS.index(" ")
        words = np.cumsum(space & ~np.roll(space, 1))
        best[(words == word) & ~space & (best != 0)] = SYMBOLS.index(OTHER)
        return [np.eye(len(SYMBOLS), dtype=np.float32)[best]]

    words, share = read(networks, unsure, strip(text))
    assert words == text
    assert 0 < share < 0.25


def test_letters_that_it_does_not_know_are_not_guessed(networks, own):
    text = LINE.format("©2020")
    assert read(networks, own, strip(text))[0] == text


def steps_of(text):
    return np.array([step for letter in text for step in (SYMBOLS.index(letter), 0)])


@pytest.mark.parametrize(
    ("word", "certainty", "again"),
    [("river", 0.9, False), ("river", 0.8, True), ("rivcr", 0.9, True), ("rivcr", 0.99, False)],
)
def test_a_word_that_is_not_english_needs_more_certainty(word, certainty, again):
    text = LINE.format(word)
    best, at = steps_of(text), 2 * text.index(word)
    certainties = np.ones(len(best))
    certainties[at + 6] = certainty
    assert doubted(best, certainties) == ([(at - 1, at + 10)] if again else [])


@pytest.mark.parametrize("best", [steps_of(f"to {OTHER * 9}"), np.zeros(24, int)])
def test_a_line_that_is_mostly_in_doubt_or_seems_blank_is_read_whole(best):
    assert doubted(best, np.ones(len(best))) == [(0, len(best))]
