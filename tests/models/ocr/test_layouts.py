"""Sentences are read whole and in order, however they are laid out."""

import math

import cv2
import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from pictures import CAPTION, animation, card, encode, scene, write_on
from PIL import Image, ImageDraw, ImageFont, ImageOps

from memetag.models.budget import Budget
from memetag.models.extraction import Extraction
from memetag.models.features import SEQUENCE, Features, in_order_shown
from memetag.models.job import Stopwatch
from memetag.models.ocr import curves, reader
from memetag.models.ocr.curves import _band, _curve, with_curves
from memetag.models.ocr.detection import _grown, find_lines
from memetag.models.ocr.handwriting import with_handwriting
from memetag.models.ocr.layout import in_reading_order
from memetag.models.ocr.lines import Box, LastFrame, Line
from memetag.models.ocr.networks import OcrNetworks
from memetag.models.ocr.spelling import spell
from memetag.models.ocr.stacks import with_stacks
from memetag.models.post import Content

SENTENCE = "THE GARDEN NEEDS MORE RAIN THIS WEEK"


def line(text, x, y, length=200, height=30, confidence=1.0):
    core = np.zeros((4, 1, 2), np.float32)
    box = Box(x=x, y=y, length=length, height=height, angle=0, score=0.9, core=core)
    return Line(box=box, text=text, confidence=confidence)


def on_an_arc(degrees):
    """Bent like a rainbow or, if negative, like a smile."""
    flat = np.asarray(card(SENTENCE, (760, 60), font=34))
    radius = 720 / math.radians(degrees)
    x, y = np.meshgrid(np.arange(-380, 380), np.arange(-260, 260))
    y = y + radius * (1 - math.cos(math.radians(degrees) / 2)) / 2
    away = (radius - y + 1j * x) / radius
    along, down = 380 + radius * np.angle(away), 30 + radius * (1 - abs(away))
    maps = along.astype("f"), down.astype("f")
    return Image.fromarray(cv2.remap(flat, *maps, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE))


def test_tight_outlined_words_keep_most_of_their_spaces(read):
    """Any one space can turn on how a CPU rounds. The likeliest symbols alone keep 15 of the 48."""
    text, font = "IT IS A CAT IN A HAT", ImageFont.load_default(80)
    image, x = scene((900, 200)), 40
    for word in text.split():
        ImageDraw.Draw(image).text((x, 50), word, "white", font, stroke_width=7, stroke_fill=0)
        x += font.getlength(word) + 15
    readings = [read(encode(image.resize((width, 200)))).text for width in range(540, 620, 10)]
    assert {reading.replace(" ", "") for reading in readings} == {text.replace(" ", "")}
    assert sum(reading.count(" ") for reading in readings) > 24


@pytest.mark.parametrize(
    ("steps", "text"),
    [
        ([(1, 0), (0, 0.05), (2, 0)], "a b"),
        ([(1, 0), (0, 0.001), (2, 0)], "ab"),
        ([(3, 0), (0, 0.05), (3, 0)], "77"),
        ([(1, 0), (4, 0.1), (2, 0)], "a b"),
        ([(1, 0), (4, 0), (2, 0)], "a-b"),
    ],
)
def test_a_space_need_not_be_the_likeliest_symbol(steps, text):
    piece = np.array([(symbol, 0.9, space) for symbol, space in steps])
    assert spell([piece], ["", "a", "b", "7", "-", " "])[0] == text


def test_a_comic_is_read_panel_by_panel(read):
    blocks = [
        "look at that\nbig cloud",
        "it is going\nto rain\non us",
        "run for\nthe bus",
        "too late",
    ]
    image = scene((700, 500))
    for text, at in zip(blocks, [(180, 130), (520, 110), (180, 380), (520, 370)], strict=True):
        write_on(image, text, at, 30)
    assert read(encode(image)).text.split("\n\n") == blocks


@pytest.mark.parametrize(
    ("lines", "text"),
    [
        (
            [line("title", 210, 0, 420)]
            + [line(f"{c}{n}{c}", x, 35 * n) for n in (1, 2) for c, x in (("a", 100), ("b", 315))],
            "title\n\na1a\na2a\n\nb1b\nb2b",
        ),
        ([line("one", 100, 0), line("row", 315, 2)], "one row"),
        ([line(x * 3, 0, y) for x, y in zip("abc", (0, 30, 78), strict=True)], "aaa\nbbb\n\nccc"),
        ([line("דלת", 100, 0), line("אחד", 500, 0)], "אחד\n\nדלת"),
    ],
    ids=["heading over close columns", "wide gap", "paragraphs", "right to left"],
)
def test_blocks(lines, text):
    assert in_reading_order(lines) == text


@seed(0)
@settings(max_examples=60, deadline=None)
@given(st.lists(st.tuples(*[st.integers(5, 150)] * 3, st.integers(5, 60)), max_size=12))
def test_each_line_is_in_the_text_once(boxes):
    lines = [line(f"line{i}", *box) for i, box in enumerate(boxes)]
    assert sorted(in_reading_order(lines).split()) == sorted(x.text for x in lines)


@pytest.mark.parametrize("degrees", [60, 180, -120, 300])
def test_text_on_an_arc(read, degrees):
    features = read(encode(on_an_arc(degrees)))
    assert (features.text, features.unexamined) == (SENTENCE, ())


@pytest.mark.parametrize("degrees", [60, 150, 180, 240, -180])
def test_an_arc_that_stays_unread_is_named(runtime, degrees):
    picture = np.asarray(on_an_arc(degrees))
    boxes = find_lines(OcrNetworks.load(runtime).detector, picture, range(len(picture)), Budget())
    lines = [Line(box=box, text="", confidence=0) for box in boxes]
    assert with_curves(picture, lines, lambda band: [], lambda boxes: {}) == (lines, True)


def test_straight_lines_that_the_detector_ran_together_are_read(ocr, monkeypatch):
    rows = ["THE GARDEN NEEDS MORE RAIN", "BEFORE THE END OF THIS WEEK", "OR IT WILL DIE"]
    picture = np.asarray(card("\n".join(rows), (1000, 1000), font=40))
    cores = [x.core for x in find_lines(ocr._networks.detector, picture, range(1000), Budget())]
    marked = cv2.fillPoly(np.zeros((1000, 1000), np.uint8), [x.astype(np.int32) for x in cores], 1)
    middles = np.int32([core.mean(axis=(0, 1)) for core in cores])
    cv2.polylines(marked, [middles], False, 1, 6)  # bridges from row to row
    [outline], _ = cv2.findContours(marked, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    merged = _grown(outline.astype(np.float32), 0.85)
    monkeypatch.setattr(reader, "find_lines", lambda *_: [merged])
    monkeypatch.setattr(curves, "_attempts", lambda *_: [[]])  # no curve fits
    text = ocr.read(picture, budget := Budget(), LastFrame(), Stopwatch())
    assert (text.splitlines(), budget.unexamined) == (rows, set())


@pytest.mark.parametrize(("rows", "named"), [(3, False), (5, True)], ids=["keyboard", "words"])
def test_only_long_columns_of_letters_count_as_unread_words(rows, named):
    lines = [line("K", 50 * x, 40 * y, length=30) for x in (1, 2, 3) for y in range(1, rows + 1)]

    def unsure(boxes):
        return {box: Line(box=box, text="kx", confidence=0.3) for box in boxes}

    picture = np.asarray(scene((300, 300)))
    assert with_stacks(picture, lines, unsure, lambda cost: True) == (lines, named)


@pytest.mark.parametrize("text", ["BRING MILK IN A TIN", "bring some bread home"])
def test_stacked_letters(read, text):
    image = scene((600, 320))
    for column, word in enumerate(text.split()):
        for row, letter in enumerate(word):
            write_on(image, letter, (80 + 100 * column, 50 + 46 * row), 40)
    assert read(encode(image)).text == text


@pytest.mark.parametrize("flip", [ImageOps.mirror, ImageOps.flip])
@pytest.mark.parametrize("text", [CAPTION, CAPTION.upper()])
def test_mirrored_text(read, flip, text):
    features = read(encode(flip(card(text))))
    assert (features.text, features.unexamined) == (text, ())


@pytest.mark.parametrize(
    ("first", "second", "confidence", "text", "unread"),
    [
        ("my neighbouk sings", "ny neighbouh sings", 0.94, "my neighbour sings", False),
        ("those thots again", "those thots again", 0.94, "those thots again", False),
        ("wnvi qoxe plirt", "mivu gaze blwt", 0.8, None, True),
    ],
    ids=["look-alike letters", "slang", "a guess"],
)
def test_handwriting_is_read_twice(first, second, confidence, text, unread):
    def again(boxes):
        return {box: Line(box=box, text=second, confidence=confidence) for box in boxes}

    lines = [line(first, 200, 50, 300, 50, confidence)]
    [found], named = with_handwriting(np.zeros((400, 400, 3), np.uint8), lines, again)
    assert named == unread
    assert unread or found.text == text


@pytest.mark.parametrize(
    ("frames", "text"),
    [
        (["go\n\nsite.org", "site.org", "home\n\nsite.org"], "go\nhome\n\nsite.org"),
        (["w", "we", "we a", "we are", "we are here"], "we are here"),
        (["the end is", "end is very", "is very near"], "the end is very near"),
        (["top\n\none", "top\n\ntwo"], "top\n\none\ntwo"),
        (["to", "be", "or", "not", "to", "be"], "to\nbe\nor\nnot\nto\nbe"),
        (["a b c", "d e f", "g h i", "a b c"], "a b c\nd e f\ng h i"),
    ],
    ids=["watermark", "typed", "scrolling", "heading", "repeated word", "loop"],
)
def test_words_in_the_order_shown(frames, text):
    assert in_order_shown(frames) == text


@pytest.mark.parametrize("at_once", [True, False])
def test_a_sentence_across_frames_is_one_more_frame(runtime, ocr, clip, at_once):
    frames = [write_on(scene((320, 200)), x, (160, 100), 60) for x in ("BUY", "A", "BOAT")]
    extraction = Extraction(Content(image=animation(frames, "PNG")), runtime)
    features = extraction.read(ocr, [clip.picture] if at_once else [])
    features = extraction.encoded(features, [0, SEQUENCE], [clip.picture])
    first, _, whole = Features.from_bytes(features.to_bytes()).with_words
    assert features.text == whole.text == "BUY\nA\nBOAT"
    assert np.array_equal(*(frame.vectors[clip.picture.fingerprint] for frame in (first, whole)))


def test_a_curve_that_is_mostly_a_gap_is_as_high_as_its_letters():
    square = np.array([[[0, 20]], [[10, 20]], [[10, 30]], [[0, 30]]], np.float32)
    letters = [_grown(square + np.float32([x, 0]), 0.9) for x in (10, 45)]
    assert _curve(letters, _band(np.arange(200) + 50j, 32), 1).height > 10


def test_a_stack_that_the_budget_does_not_cover_is_left_as_it_is():
    lines = [line(letter, 50, 40 * row, length=30) for row, letter in enumerate("HOTEL", 1)]
    picture, budget, asked = np.zeros((60_000, 100, 3), np.uint8), Budget(seconds=0.01), []
    found = with_stacks(picture, lines, asked.append, lambda cost: budget.afford(cost, "lines"))
    assert (found, asked, budget.unexamined) == ((lines, False), [], {"lines"})
