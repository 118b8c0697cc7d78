"""PNGs and colour profiles that a browser shows in another way than Pillow does."""

import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from pictures import animation, card, encode, scene
from PIL import Image, ImageCms

from memetag.models.budget import Budget
from memetag.models.errors import BadPost
from memetag.models.images import png
from memetag.models.images.colours import FrameColours
from memetag.models.images.decoding import pictures

PHOTO = scene((48, 32))
WORDS = np.asarray(card("hidden", (160, 64), mode="L")) > 128  # False on the letters
SRGB = (0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
ADAM7 = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2)]
ADAM7 += [(0, 1, 1, 2)]


def chunk(kind, body=b"", *, damaged=False):
    checksum = zlib.crc32(kind + body) ^ damaged
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", checksum)


def with_chunks(data, *chunks, at=33):
    return data[:at] + b"".join(chunks) + data[at:]


def gamma(value, **options):
    return chunk(b"gAMA", round(value * 1e5).to_bytes(4), **options)


def profile(power, primaries=SRGB):
    return imagecodecs.cms_profile(
        "rgb", whitepoint=(0.3127, 0.329), primaries=primaries, gamma=power
    )


def profile_chunk(icc):
    return chunk(b"iCCP", b"name\0\0" + zlib.compress(icc, 1))


def padded(icc, size):
    return size.to_bytes(4) + icc[4:].ljust(size - 4, b"\0")


def faint(mode="RGB"):
    """The words differ from the paper by 6 levels of 255."""
    return Image.fromarray(np.where(WORDS, 255, 249).astype(np.uint8)).convert(mode)


def shows_the_words(picture):
    grey = picture.mean(axis=2)
    return grey[WORDS].mean() - grey[~WORDS].mean() > 150


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P", "I;16"])
def test_a_gamma_is_both_ignored_and_applied(mode):
    image = faint("L").convert(mode)
    if mode == "I;16":  # with one black pixel, or the stored values are stretched
        image = Image.fromarray(np.asarray(faint("L")).astype(np.uint16) * 257)
        image.putpixel((0, 0), 0)
    stored, shown = pictures(with_chunks(encode(image), gamma(0.01)))
    assert np.array_equal([stored], list(pictures(encode(image))))
    assert shows_the_words(shown)
    assert not shows_the_words(stored)


@pytest.mark.parametrize("step", [(2, 2), (3, 3), (4, 4), (2, 1)])
def test_a_picture_hidden_in_a_lattice_comes_out_solid(step):
    pixels = np.array(scene((160, 64)).convert("L")) // 2
    lattice = np.s_[:: step[0], :: step[1]]
    pixels[lattice] = np.where(WORDS, 255, 235)[lattice]
    _, shown = pictures(with_chunks(encode(Image.fromarray(pixels)), gamma(0.01)))
    assert shows_the_words(shown)
    assert np.ptp(shown[4:12, 4:12]) == 0


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (9, 1)])
def test_the_smallest_pictures_take_a_gamma(size):
    assert len(list(pictures(with_chunks(encode(Image.new("L", size, 200)), gamma(0.01))))) == 2


@pytest.mark.parametrize(
    "chunks",
    [
        [gamma(0.01, damaged=True)],
        [gamma(0.45, damaged=True), gamma(0.01)],
        [gamma(0), gamma(0.01), gamma(0.45)],
        [gamma(0.01), chunk(b"cHRM", bytes(32))],
        [gamma(0.01), profile_chunk(b"not a profile")],
        [gamma(0.01), profile_chunk(profile(0.1))],
        [gamma(0.01), chunk(b"tEXt", b"gamma\x000.45")],
        [profile_chunk(padded(profile(100), 3 * 2**20))],
    ],
)
def test_other_chunks_do_not_mask_the_colours(chunks):
    assert shows_the_words(list(pictures(with_chunks(encode(faint()), *chunks)))[-1])


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "AVIF", "HEIF", "TIFF"])
def test_a_profile_that_does_what_a_gamma_does(format):
    options = {"JPEG": {"quality": 100}, "AVIF": {"quality": 100}, "HEIF": {"quality": 100}}
    options["WEBP"] = {"lossless": True}
    data = encode(faint(), format, icc_profile=profile(100), **options.get(format, {}))
    assert [shows_the_words(picture) for picture in pictures(data)] == [False, True]


def test_a_profile_with_a_curve_that_singles_out_one_level():
    curve = np.linspace(0, 1, 256, dtype=np.float32) ** 2.2
    curve[249] = 0
    icc = imagecodecs.cms_profile("gray", whitepoint=(0.3127, 0.329), transferfunction=curve)
    assert shows_the_words(list(pictures(encode(faint("L"), icc_profile=icc)))[-1])


def test_a_profile_with_a_look_up_table():
    curve = bytes(255 * (level > 252) for level in range(256))
    corners = b"".join(bytes([85 * n.bit_count(), 128, 128]) for n in range(8))  # L, a, b
    matrix = struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    table = b"mft1" + bytes([0, 0, 0, 0, 3, 3, 2, 0]) + matrix + curve * 3 + corners
    table += bytes(range(256)) * 3
    header = b"\2" + profile(1)[9:20] + b"Lab " + profile(1)[24:128]
    tags = struct.pack(">I4sII", 1, b"A2B0", 144, len(table))
    icc = (144 + len(table)).to_bytes(4) + bytes(4) + header + tags + table
    assert shows_the_words(list(pictures(encode(faint(), icc_profile=icc)))[-1])


def test_primaries_that_magnify_a_faint_colour():
    image = Image.fromarray(np.where(WORDS[..., None], 128, [128, 136, 128]).astype(np.uint8))
    points = struct.pack(">8i", 31270, 32900, 90000, 30000, -200000, 150000, 15000, -50000)
    stored, shown = pictures(with_chunks(encode(image), chunk(b"cHRM", points)))
    assert np.ptp(shown, axis=(0, 1)).max() > 3 * np.ptp(stored)


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_colours_are_applied_before_a_large_picture_is_shrunk(format):
    pixels = np.full((1536, 3072), 200, np.uint8)
    pixels[::2, :1536:2] = 255
    data = encode(Image.fromarray(pixels), format, icc_profile=profile(100), quality=100)
    _, shown = pictures(data)
    assert shown.shape[1] == 1536
    assert shown[:, :700].min() > 30 > shown[:, 800:].max()


def test_each_frame_of_a_transparent_animation_is_recoloured():
    frames = [faint("RGBA"), faint("RGBA").rotate(180)]
    for frame in frames:
        frame.paste((0, 0, 0, 0), (0, 0, 10, 10))
    shown = list(pictures(with_chunks(animation(frames, "PNG"), gamma(0.01))))
    assert sum(map(shows_the_words, shown)) == 2  # on white and on black
    assert sum(shows_the_words(picture[::-1, ::-1]) for picture in shown) == 2


def test_colours_that_the_budget_does_not_cover_are_named():
    budget = Budget(seconds=0)
    assert len(list(pictures(with_chunks(encode(faint()), gamma(0.01)), budget=budget))) == 1
    assert budget.unexamined == {"frames"}


@pytest.mark.parametrize(
    "usual",
    [
        gamma(0.45455),
        gamma(1 / 1.8),
        profile_chunk(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()),
        profile_chunk(profile(2.2, (0.68, 0.32, 0.265, 0.69, 0.15, 0.06))),
        profile_chunk(profile(2.2, (0.64, 0.33, 0.21, 0.71, 0.15, 0.06))),
        profile_chunk(profile(2.4, (0.708, 0.292, 0.17, 0.797, 0.131, 0.046))),
        profile_chunk(profile(1.8, (0.7347, 0.2653, 0.1596, 0.8404, 0.0366, 0.0001))),
    ],
    ids=["2.2", "1.8", "sRGB", "P3", "Adobe RGB", "BT.2020", "ProPhoto"],
)
def test_usual_colours_are_left_as_stored(usual):
    vivid = Image.fromarray(np.asarray(PHOTO) * 2)
    assert np.array_equal(list(pictures(with_chunks(encode(vivid), usual))), [vivid])


MEGABYTES = zlib.compress(bytes(3 * 2**20))
KINDS = b"tEXt zTXt iTXt iCCP gAMA cHRM sRGB pHYs tIME bKGD sBIT eXIf tRNS acTL fcTL prVt".split()
SKIPPED = {
    **{f"{kind} checksum": chunk(kind, b"a\0\0bc", damaged=True) for kind in KINDS},
    **{f"{kind} empty": chunk(kind) for kind in KINDS},
    "large zTXt": chunk(b"zTXt", b"Comment\0\0" + MEGABYTES) * 30,
    "large XMP": chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + MEGABYTES),
    "large iCCP": chunk(b"iCCP", b"name\0\0" + MEGABYTES),
    "large eXIf": chunk(b"eXIf", Image.Exif().tobytes()[6:] + bytes(3 * 2**20)),
    "text named interlace": chunk(b"tEXt", b"interlace\x001"),
    "text named transparency": chunk(b"tEXt", b"transparency\x001"),
}


@pytest.mark.parametrize("at", [33, -12], ids=["before the pixels", "after"])
@pytest.mark.parametrize("name", SKIPPED)
def test_a_chunk_that_browsers_skip_changes_nothing(name, at):
    assert np.array_equal(list(pictures(with_chunks(encode(PHOTO), SKIPPED[name], at=at))), [PHOTO])


def test_transparency_counts_only_where_a_browser_takes_it():
    data, black = encode(card()), bytes(6)
    assert len(list(pictures(with_chunks(data, chunk(b"tRNS", black))))) == 2
    for skipped in (
        with_chunks(data, chunk(b"tRNS", black, damaged=True)),
        with_chunks(data, chunk(b"tRNS", black), at=-12),
    ):
        assert np.array_equal(list(pictures(skipped)), [card()])


def test_an_animation_with_bad_checksums_keeps_its_frames():
    frames = [scene((48, 32), seed) for seed in range(3)]
    data = bytearray(animation(frames, "PNG"))
    data[data.find(b"acTL") + 12] ^= 1
    data[data.find(b"fcTL") + 30] ^= 1
    assert np.array_equal(list(pictures(bytes(data))), frames)


def test_a_profile_over_the_limit_is_refused_before_it_is_unpacked():
    claimed = (png.MAX_PROFILE_BYTES + 1).to_bytes(4) + profile(100)[4:]
    with pytest.raises(BadPost, match="colour profile is over"):
        next(pictures(with_chunks(encode(PHOTO), profile_chunk(claimed))))


def cgbi(image, *, interlaced):
    """Blue first, premultiplied, and deflated with no header or checksum."""
    alpha = image.mode == "RGBA"
    pixels = np.frombuffer((image.convert("RGBa") if alpha else image).tobytes(), np.uint8)
    pixels = pixels.reshape(image.height, image.width, -1)[..., [2, 1, 0, 3][: 3 + alpha]]
    passes = [pixels[y::dy, x::dx] for x, y, dx, dy in ADAM7] if interlaced else [pixels]
    rows = b"".join(b"\0" + row.tobytes() for part in passes for row in part)
    packed = zlib.compress(rows, wbits=-15)
    header = struct.pack(">IIBBBBB", *image.size, 8, 6 if alpha else 2, 0, 0, interlaced)
    chunks = [(b"CgBI", b"\x50\0\x20\x02"), (b"IHDR", header)]
    chunks += [(b"IDAT", packed[:100]), (b"IDAT", packed[100:]), (b"IEND", b"")]
    return png.START + b"".join(chunk(*parts) for parts in chunks)


@pytest.mark.parametrize("interlaced", [False, True])
@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_apples_png_shows_what_the_standard_one_does(mode, interlaced):
    image = PHOTO.copy()
    if mode == "RGBA":
        image.putalpha(Image.linear_gradient("L").resize(image.size))
    shown = np.array(list(pictures(cgbi(image, interlaced=interlaced))), int)
    wanted = np.array(list(pictures(encode(image))))
    assert shown.shape == wanted.shape
    assert np.abs(shown - wanted).max() <= 2


def test_frames_share_a_profile_and_pay_for_each_change_of_it():
    budget, frame = Budget(seconds=0), Image.new("RGB", (4, 4))
    colours = FrameColours(budget)
    frame.info["icc_profile"] = profile(40)
    assert (first := colours.of(frame))
    assert colours.of(frame.copy()) is first
    assert not budget.unexamined
    frame.info["icc_profile"] = profile(30)
    assert not colours.of(frame)
    assert budget.unexamined == {"frames"}
