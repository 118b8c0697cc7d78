"""The words that a viewer sees are the words that get judged."""

from functools import partial

import numpy as np
import pytest
from pictures import CAPTION, LINES, animation, card, encode, scene, write_on
from PIL import Image, ImageOps

from memetag.models import extraction
from memetag.models.budget import Budget


def exif_rotated():
    exif = Image.Exif()
    exif[0x0112] = 5  # transposed: no turning of lines can undo it
    return encode(card().transpose(Image.Transpose.TRANSPOSE), "JPEG", exif=exif)


def sixteen_bit():
    # Both ink and paper are above 255, where a plain conversion clips to white.
    return encode(Image.fromarray(np.asarray(card(mode="L"), np.uint16) * 200 + 5000))


def transparent(ink):
    """The hidden pixels have the ink's colour, so dropping the alpha channel erases the text."""
    image = Image.new("RGBA", (640, 400), ink)
    image.putalpha(card(mode="L", paper=0, ink=255))
    return image


def cut_short():
    data = encode(write_on(scene((640, 900)), CAPTION, (320, 120), 40), "JPEG")
    return data[: len(data) * 3 // 4]


def late_frame(format):
    frames = [scene((640, 400), seed) for seed in range(6)]
    write_on(frames[4], CAPTION, (320, 200), 40)
    return animation(frames, format)


def turned(degrees, text=CAPTION):
    return encode(card(text).rotate(degrees, Image.Resampling.BICUBIC, True, fillcolor="white"))


TWINS = {
    **{
        format: partial(encode, card(), format)
        for format in ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF", "BMP", "TIFF")
    },
    "exif": exif_rotated,
    "bad exif": lambda: encode(card(), "WEBP", exif=b"Exif\0\0garbage"),
    "floating point": lambda: encode(
        Image.fromarray(np.asarray(card(mode="L"), "f") / 255), "TIFF"
    ),
    "desktop": lambda: encode(write_on(scene((2560, 1440)), CAPTION, (900, 700), 20)),
    "cmyk": lambda: encode(card().convert("CMYK"), "JPEG"),
    "16-bit": sixteen_bit,
    "palette": lambda: encode(card().quantize(16)),
    "1-bit": lambda: encode(card().convert("1", dither=Image.Dither.NONE)),
    "grey with alpha": lambda: encode(transparent("black").convert("LA")),
    "black on transparent": lambda: encode(transparent("black")),
    "white on transparent": lambda: encode(transparent("white")),
    "cut short": cut_short,
    **{f"late in {format}": partial(late_frame, format) for format in ("GIF", "WEBP", "PNG")},
    "tall": lambda: encode(write_on(scene((1000, 10_000)), CAPTION, (500, 9000), 22)),
    "wide": lambda: encode(write_on(scene((10_000, 1000)), CAPTION, (8000, 500), 22)),
    "across tiles": lambda: encode(write_on(scene((500, 5000)), CAPTION, (250, 1010), 24)),
    "small": lambda: encode(write_on(scene((2000, 1500)), CAPTION, (900, 1200), 30), "JPEG"),
    "small, in a photo": lambda: encode(
        write_on(scene((4000, 3000)), CAPTION, (900, 700), 60), "JPEG"
    ),
    **{f"turned {d}": partial(turned, d) for d in (12, -25, 45, 90, 135, 180, 270)},
    "wide border": lambda: encode(ImageOps.expand(card(font=16), 1500, "white")),
    "wide frame": lambda: encode(ImageOps.expand(card(font=16), 1500, "navy")),
}


@pytest.mark.parametrize("name", TWINS)
def test_reads_as_its_clean_twin(read, name):
    features = read(TWINS[name]())
    assert features.text.splitlines() == LINES
    assert features.unexamined == ()


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_turned_capitals(read, degrees):
    text = "NO ONE KNOWS\nHOW SOON IS NOW"
    assert read(turned(degrees, text)).text == text


def test_one_line_upside_down_among_upright_ones(read):
    image = card(size=(640, 500), at=(320, 120))
    image.paste(card("a hidden message", (640, 100)).rotate(180), (0, 350))
    assert read(encode(image)).text == f"{CAPTION}\n\na hidden message"


def test_a_very_long_line_is_read_in_pieces(read):
    words = " ".join(LINES * 6)
    assert read(encode(card(words, (3600, 200), font=28))).text == words


def test_a_picture_with_no_text_has_no_words(read):
    assert read(encode(scene((640, 400)))).with_words == []
    assert read(encode(Image.new("RGB", (1, 1)))).with_words == []


def test_a_repeated_frame_is_judged_once(read):
    frames = [card(), scene((640, 400)), card()]
    assert len(read(animation(frames, "PNG")).with_words) == 1


def test_frames_that_differ_by_one_letter_are_both_judged(read):
    frames = [write_on(scene((640, 400)), t, (320, 200), 16) for t in ("a good cat", "a good rat")]
    assert read(animation(frames, "PNG")).text == "a good cat\na good rat"


def test_a_caption_is_read_once_over_a_moving_background(read, monkeypatch):
    monkeypatch.setattr(extraction, "Budget", partial(Budget, seconds=0.65))
    frames = [write_on(scene((640, 400), seed), CAPTION, (320, 200), 40) for seed in range(5)]
    features = read(animation(frames, "GIF"))
    assert (len(features.frames), features.text, features.unexamined) == (5, CAPTION, ())


def test_frames_past_the_budget_are_named(read, monkeypatch):
    monkeypatch.setattr(extraction, "Budget", partial(Budget, seconds=0.3))
    features = read(late_frame("PNG"))
    assert (features.text, features.unexamined) == ("", ("frames",))


def test_lines_past_the_budget_are_named(read, monkeypatch):
    monkeypatch.setattr(extraction, "Budget", partial(Budget, seconds=0.042))
    features = read(encode(card()))
    assert len(features.text.splitlines()) == 1
    assert features.unexamined == ("lines",)


def test_text_that_is_found_and_cannot_be_read_is_named(read):
    noise = card()
    for x in range(0, 640, 9):  # each sliver of the letters is turned over
        noise.paste(ImageOps.flip(noise.crop((x, 140, x + 4, 260))), (x, 140))
    assert read(encode(noise)).unexamined == ("unreadable_text",)
