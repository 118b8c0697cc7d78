import numpy as np
import pytest
from pictures import encode
from PIL import Image

from memetag.models.errors import BadPost
from memetag.models.images.decoding import FORMATS, pictures
from memetag.models.images.truncation import is_cut_short

FRAMES = [
    Image.fromarray(pixels)
    for pixels in np.random.default_rng(0).integers(0, 256, (3, 40, 40, 3), dtype=np.uint8)
]
THUMBNAIL = b"Exif\0\0" + encode(Image.new("RGB", (8, 8)), "JPEG")
ANIMATED = {"save_all": True, "append_images": FRAMES[1:]}
KINDS = [
    *((format, {}) for format in FORMATS),
    *((format, ANIMATED) for format in ("GIF", "PNG", "WEBP", "AVIF", "TIFF")),
    ("JPEG", {"progressive": True}),
    ("JPEG", {"exif": THUMBNAIL, "restart_marker_blocks": 1}),
]


@pytest.mark.parametrize(("format", "options"), KINDS)
def test_a_whole_file_is_whole_whatever_follows_it(format, options):
    for trailer in (b"", b"\n", b"a phone's video \xff\xda\0\0"):
        assert not is_cut_short(encode(FRAMES[0], format, **options) + trailer)


@pytest.mark.filterwarnings("ignore:Truncated File Read")
@pytest.mark.parametrize(("format", "options"), KINDS)
def test_no_cut_loses_part_of_a_picture_unnoticed(format, options):
    whole = encode(FRAMES[0], format, **options)
    unnoticed = [n for n in range(12, len(whole)) if not is_cut_short(whole[:n])]
    assert format == "TIFF" or len(unnoticed) < 8
    for length in unnoticed[:: len(unnoticed) // 20 + 1]:
        try:
            shown = list(pictures(whole[:length]))
        except BadPost:
            continue
        assert np.array_equal(shown, list(pictures(whole)))
