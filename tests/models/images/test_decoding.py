import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pictures import animation, card, encode, scene
from PIL import Image, ImageFile

from memetag.models.errors import BadPost
from memetag.models.images import decoding
from memetag.models.images.decoding import FORMATS, pictures
from memetag.models.post import MAX_IMAGE_BYTES

SMALL = [encode(scene((24, 16)), format) for format in FORMATS]
SMALL += [animation([scene((24, 16), i) for i in range(3)], f) for f in ("GIF", "PNG", "WEBP")]


def refusal(data):
    with pytest.raises(BadPost) as caught:
        list(pictures(data))
    return caught.value


def png_claiming(width, height):
    data = bytearray(encode(Image.new("L", (1, 1))))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.fixture
def no_decoding(monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (b"", "empty_image"),
        (b"hello", "unsupported_format"),
        (b"\xff\xd8\xff\xe0 not really a JPEG", "corrupt_image"),
        (SMALL[0] + bytes(MAX_IMAGE_BYTES), "too_large"),
        (SMALL[0] + b"\xff\xda" * 501, "too_large"),
        (png_claiming(12_000, 12_000), "too_many_pixels"),
        (png_claiming(60_000, 60_000), "too_many_pixels"),
        (png_claiming(1, 5_000_000), "too_many_pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_without_decoding(data, code, no_decoding):
    assert refusal(data).code == code


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF"])
def test_too_many_frames(format, monkeypatch):
    data = animation([scene((24, 16), i) for i in range(3)], format)
    monkeypatch.setattr(decoding, "MAX_FRAMES", 3)
    assert len(list(pictures(data))) == 3
    monkeypatch.setattr(decoding, "MAX_FRAMES", 2)
    assert refusal(data).code == "too_many_frames"


def test_pages_that_outgrow_the_first_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_ANIMATION_PIXELS", 25_000)
    pages = [Image.new("RGB", size) for size in [(1, 1)] + [(100, 100)] * 3]
    assert refusal(animation(pages, "TIFF")).code == "too_many_pixels"


def test_other_formats_are_refused_by_name():
    assert refusal(encode(card(), "ICO")).message.startswith("ICO is not supported")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF"])
def test_a_header_with_no_picture_is_corrupt_rather_than_blank(format):
    data = encode(scene((300, 300)), format)
    start = {"JPEG": data.find(b"\xff\xda") + 14, "PNG": data.find(b"IDAT") + 4, "GIF": 793}[format]
    assert refusal(data[:start]).code == "corrupt_image"


def test_a_large_jpeg_is_decoded_at_reduced_size():
    [picture] = pictures(encode(scene((4000, 3000)), "JPEG"))
    assert picture.shape == (1500, 2000, 3)


def test_an_alpha_channel_that_hides_nothing_gives_one_picture():
    assert len(list(pictures(encode(card().convert("RGBA"))))) == 1


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(SMALL), st.lists(st.tuples(st.floats(0, 1), st.binary(max_size=4))), st.data()
)
@pytest.mark.filterwarnings("ignore")
def test_any_damage_gives_pictures_or_a_bad_post(original, edits, data):
    damaged = bytearray(original)
    for where, patch in edits[:4]:
        start = int(where * len(damaged))
        damaged[start : start + len(patch)] = patch
    damaged = damaged[: data.draw(st.sampled_from([None, len(damaged) // 2]))]
    try:
        found = list(pictures(bytes(damaged)))
    except BadPost as error:
        assert error.code in {"corrupt_image", "unsupported_format", "too_many_pixels"}
    else:
        assert found
        assert all(p.dtype == np.uint8 and p.shape[2] == 3 and p.size for p in found)
