"""A PDQ list matches the very files that it was made from.

Meta's hashers take the stored pixels. The hashes here are those of pdqhash 0.2.8, which wraps their
code, for `Image.open(file).convert("RGB")`; one is after `thumbnail((512, 512))`.
"""

from datetime import UTC, datetime

import numpy as np
import pytest
from pictures import encode
from PIL import ExifTags, Image, ImageOps
from sklearn.datasets import load_sample_images

from memetag.models.assessment import Assessment
from memetag.models.bank.bank import Bank
from memetag.models.bank.entry import Entry
from memetag.models.features import Features
from memetag.models.images.pdq import pdq_of

PHOTO = Image.fromarray(load_sample_images().images[0])


def turned(orientation, image=PHOTO, format="JPEG"):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return encode(image, format, exif=exif)


def cut_out(mode="RGBA", image=PHOTO):
    alpha = Image.new("L", image.size, 255)
    alpha.paste(0, (0, image.height // 2, image.width // 2, image.height))
    image = image.convert(mode[:-1])
    image.putalpha(alpha)
    return image


def invisible():
    image = PHOTO.copy()
    image.putalpha(0)
    return image


def with_a_clear_colour():
    levels = PHOTO.convert("L").point(lambda level: level // 64 * 64)
    return encode(levels.convert("P"), transparency=0)


FILES = {
    **{f"orientation {n}": lambda n=n: turned(n) for n in (2, 3, 6, 7)},
    "large and turned": lambda: turned(8, PHOTO.resize((4000, 3000))),
    "alpha": lambda: encode(cut_out()),
    "grey alpha": lambda: encode(cut_out("LA")),
    "large alpha": lambda: encode(cut_out(image=PHOTO.resize((3000, 1000))), "TIFF"),
    "alpha, shrunk first": lambda: encode(cut_out()),
    "alpha and turned": lambda: turned(6, cut_out(), "PNG"),
    "invisible": lambda: encode(invisible()),
    "palette": with_a_clear_colour,
}
METAS = {
    "orientation 2": "bf18cef3407e8678e6833b1937d14066988e5cd2046eac5f783103f157abf50e",
    "orientation 3": "bf18cef3407e8678e6833b1937d14066988e5cd2046eac5f783103f157abf50e",
    "orientation 6": "bf18cef3407e8678e6833b1937d14066988e5cd2046eac5f783103f157abf50e",
    "orientation 7": "bf18cef3407e8678e6833b1937d14066988e5cd2046eac5f783103f157abf50e",
    "large and turned": "bb18cef3407e8678e683bb1937d14067988e5cd20c6eac5f783103f157a1f50e",
    "alpha": "bf18cef3407e8678e6833b1937d14066988e5cd2046eac5f783103f157abf50e",
    "grey alpha": "bf18cef3407e8678e6833b1937d14066988e5cd2046eac5f783103f157abf50e",
    "large alpha": "bb18cef3407e8678e683bb1937d14067988e5cd20c6eac5f781103f157a3f50e",
    "alpha, shrunk first": "3e0186f2447ec05eec917b0933d131571cec5cd2bc6ea87f487167e057ab911b",
    "alpha and turned": "bf18cef3407e8678e6833b1937d14066988e5cd2046eac5f783103f157abf50e",
    "invisible": "bf18cef3407e8678e6833b1937d14066988e5cd2046eac5f783103f157abf50e",
    "palette": "9f18c6f3407ec76ce6833b1937d10066988e5ef0146eac5b783103f157abf50e",
}


@pytest.fixture
def seen(read):
    def assess(file):
        # With words given, no OCR runs.
        features = read(file, "words")
        cached = Assessment(pdq=Features.from_bytes(features.to_bytes()).pdq).model_dump_json()
        return Assessment.model_validate_json(cached)

    return assess


def match(result, **entry):
    bank = Bank()
    bank.put(Entry(decision="block", decided_at=datetime.now(UTC), **entry))
    return bank.match("0" * 64, result)


@pytest.mark.parametrize("name", FILES)
def test_a_list_matches_the_file_that_it_was_made_from(seen, name):
    found = match(seen(FILES[name]()), pdq=METAS[name])
    assert found and found.distance <= 15


def test_the_verdicts_hash_and_an_images_entry_are_of_the_picture_as_shown(seen):
    result = seen(turned(3, format="PNG"))
    assert result.pdq.hash == pdq_of(np.asarray(ImageOps.flip(ImageOps.mirror(PHOTO)))).hash
    assert match(result, pdq=result.pdq.hash) and match(
        result, sha256="a" * 64, pdq=result.pdq.hash
    )
    assert not match(result, sha256="a" * 64, pdq=METAS["orientation 3"])


@pytest.mark.parametrize("mode", ["1", "L", "P", "I;16", "RGB"])
def test_any_mode_may_be_turned_and_have_a_clear_colour(seen, mode):
    image = PHOTO.convert("L").convert(mode)
    image.info["transparency"] = (0, 0, 0) if mode == "RGB" else 0
    assert seen(turned(6, image, "PNG")).pdq.stored
