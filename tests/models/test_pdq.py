import numpy as np
import pdqhash
import pytest
from pictures import CAPTION, encode, scene, write_on
from PIL import Image
from sklearn.datasets import load_sample_images

from memetag.models.extraction import extract
from memetag.models.features import Features
from memetag.models.pdq import pdq_of
from memetag.models.post import Content
from memetag.models.stopwatch import Stopwatch


def distance_from_metas(found, image):
    bits, quality = pdqhash.compute(np.array(image))
    assert abs(found.quality - quality) <= 2
    return (int(found.hash, 16) ^ int("".join(map(str, bits)), 2)).bit_count()


@pytest.mark.parametrize(
    "size", [(640, 427), (90, 70), (257, 385), (1500, 1100), (300, 2000), (500, 5000)]
)
@pytest.mark.parametrize("contrast", [1, 0.1])
def test_hash_and_quality_are_those_of_metas_code(size, contrast):
    for photo in load_sample_images().images:
        image = Image.fromarray((photo * contrast).astype(np.uint8)).resize(size)
        assert distance_from_metas(pdq_of(np.asarray(image)), image) <= (4 if contrast == 1 else 10)


def test_a_plain_picture_has_no_quality():
    assert pdq_of(np.full((1, 1, 3), 200, np.uint8)).quality == 0


@pytest.mark.parametrize("text", ["", CAPTION])
def test_a_post_is_hashed_whole_and_the_hash_is_stored(ocr, encoder, text):
    image = Image.new("RGB", (3000, 2200), "white")
    image.paste(write_on(scene((1500, 1000)), text, (750, 500), 90), (300, 200))
    features = extract(Content(image=encode(image, "JPEG")), ocr, encoder, Stopwatch())
    assert distance_from_metas(Features.from_bytes(features.to_bytes()).pdq, image) <= 10
