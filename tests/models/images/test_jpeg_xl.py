import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from imagecodecs import cms_profile, jpegxl_encode, jpegxl_encode_jpeg
from pictures import card, encode, scene
from PIL import ExifTags, Image

from memetag.models.budget import Budget, Heavy
from memetag.models.errors import BadPost
from memetag.models.images import decoding, jpeg_xl
from memetag.models.images.decoding import pictures
from memetag.models.images.truncation import is_cut_short

FRAMES = [scene((48, 32), seed) for seed in range(3)]


def jxl(pixels, **options):
    options = {"lossless": "distance" not in options, "effort": 1, **options}
    return bytes(jpegxl_encode(np.asarray(pixels), **options))


def claiming(width, height):
    """The headers of a lossy picture of any size, with empty sections."""

    def packed(*fields):
        bits = "".join(f"{value:0{length}b}"[::-1] for value, length in fields)
        return int(bits[::-1], 2).to_bytes(-(-len(bits) // 8), "little")

    def groups(side):
        return -(-width // side) * -(-height // side)

    size = (0, 1), (3, 2), (height - 1, 30), (0, 3), (3, 2), (width - 1, 30)
    defaults, in_order = (1, 1), (0, 1)
    sections = bytes(-(-12 * (2 + groups(2048) + groups(256)) // 8))
    return b"\xff\x0a" + packed(*size, defaults, defaults) + packed(defaults, in_order) + sections


def refusal(data):
    with pytest.raises(BadPost) as caught:
        list(pictures(data))
    return caught.value


def assert_alike(data, other, within):
    shown, wanted = np.array(list(pictures(data)), int), np.array(list(pictures(other)))
    assert shown.shape == wanted.shape
    assert np.abs(shown - wanted).mean() <= within


@pytest.fixture
def no_decoding(monkeypatch):
    monkeypatch.setattr(jpeg_xl.JpegXlFile, "load", lambda _: pytest.fail("it was decoded"))


@pytest.mark.parametrize("container", [False, True])
@pytest.mark.parametrize("options", [{}, {"distance": 1}], ids=["lossless", "lossy"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA"])
def test_it_shows_what_a_png_does(mode, options, container):
    image = FRAMES[0].convert(mode)
    if "A" in mode:
        image.putalpha(Image.linear_gradient("L").resize(image.size))
    assert_alike(jxl(image, usecontainer=container, **options), encode(image), 3 if options else 0)


@pytest.mark.parametrize("options", [{}, {"distance": 1}], ids=["lossless", "lossy"])
def test_deep_linear_colours_are_shown_in_srgb(options):
    linear = (((np.asarray(FRAMES[0]) / 255 + 0.055) / 1.055) ** 2.4 * 65535).astype(np.uint16)
    *_, shown = pictures(jxl(linear, **options))
    assert np.abs(shown.astype(int) - FRAMES[0]).mean() < 3


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_repacked_jpeg_is_turned_like_the_jpeg(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    jpeg = encode(FRAMES[0], "JPEG", exif=exif)
    assert_alike(bytes(jpegxl_encode_jpeg(jpeg)), jpeg, 2)


def test_a_profile_that_shows_another_picture_is_applied():
    steep = cms_profile("gray", whitepoint=(0.3127, 0.329), gamma=20)
    jpeg = encode(FRAMES[0].convert("L"), "JPEG", icc_profile=steep)
    assert len(list(pictures(jpeg))) == 2
    assert_alike(bytes(jpegxl_encode_jpeg(jpeg)), jpeg, 3)


def test_each_frame_is_shown_while_the_budget_lasts():
    assert np.array_equal(list(pictures(jxl(FRAMES))), FRAMES)
    budget = Budget(seconds=0)
    assert np.array_equal(list(pictures(jxl(FRAMES), budget=budget)), FRAMES[:1])
    assert budget.unexamined == {"frames"}


def test_a_long_lossy_animation_stays_within_its_memory():
    frames = FRAMES * 100
    assert len(list(pictures(jxl(frames, distance=1)))) == 3


def test_too_many_frames(monkeypatch, no_decoding):
    monkeypatch.setattr(decoding, "MAX_FRAMES", 2)
    assert refusal(jxl(FRAMES)).code == "too_many_frames"


@pytest.mark.parametrize("size", [(9000, 9000), (30_000, 30_000), (70_000, 300)])
def test_a_huge_one_is_refused_without_decoding(size, no_decoding):
    assert refusal(claiming(*size)).code == "too_many_pixels"


def test_a_phones_largest_photo_is_admitted_as_heavy_without_decoding(no_decoding):
    with pytest.raises(Heavy):
        next(pictures(claiming(8160, 6144), budget=Budget(light=True)))


def test_the_decoder_gets_no_more_memory_than_was_admitted(monkeypatch):
    data = jxl(card(), distance=1)
    monkeypatch.setattr(jpeg_xl, "_HEAP_FOR_ANY_FILE", 2**16)
    monkeypatch.setitem(jpeg_xl._HEAP_FOR_EACH_SAMPLE, "lossy", 1)
    assert "more to decode than its header implies" in refusal(data).message


@pytest.mark.parametrize("container", [False, True])
def test_no_cut_goes_unnoticed(container):
    whole = jxl(FRAMES, usecontainer=container)
    assert not is_cut_short(whole)
    assert not is_cut_short(whole + b"more")
    for length in range(12, len(whole), len(whole) // 30):
        assert is_cut_short(whole[:length]) == container
        assert refusal(whole[:length]).code == "corrupt_image"


def test_a_picture_in_several_boxes_is_whole_with_the_last():
    whole = bytes(jpegxl_encode_jpeg(encode(FRAMES[0], "JPEG")))
    assert whole.count(b"jxlp") > 1
    assert [n for n in range(12, len(whole) + 1) if not is_cut_short(whole[:n])] == [len(whole)]


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([jxl(FRAMES), jxl(FRAMES[0], distance=1)]), st.data())
def test_any_damage_gives_pictures_or_a_bad_post(original, data):
    damaged = bytearray(original)
    damaged[data.draw(st.integers(2, len(original) - 1))] ^= data.draw(st.integers(1, 255))
    try:
        assert list(pictures(bytes(damaged)))
    except BadPost as error:
        assert error.code in {"corrupt_image", "too_many_pixels"}
