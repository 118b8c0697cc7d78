"""The hashes and qualities here are those of Meta's own code, which needs a C++ compiler.

They are `pdqhash.compute(np.array(image))` of pdqhash 0.2.8, with the first bit as the highest.
"""

import numpy as np
import pytest
from pictures import CAPTION, encode, scene, write_on
from PIL import Image
from sklearn.datasets import load_sample_images

from memetag.models.features import Features
from memetag.models.images.pdq import pdq_of

PHOTOS = [
    (0, (640, 427), 1, "bf18cef3407e8678e6833b1937d14066988e5cd2046eac5f783103f157abf50e", 100),
    (1, (640, 427), 1, "673966dcb772a66499a69a666196a9476599a21b9649a659596624b3e58ea693", 100),
    (0, (90, 70), 1, "2b18dee3407e8678e687bb1937d14066988e5af29c6eac5ff81103f157a1f10e", 100),
    (1, (90, 70), 1, "e63964dcb676a63c19e69a676192a94725cda21b9649a659596624b3e58ea693", 100),
    (0, (257, 385), 1, "bf18cef3407e867ae6833b1937d14066988c5cd21c6eac5d783103f157a3f50e", 100),
    (1, (257, 385), 1, "673966dcb672a66499a69a66619aa9472599a21b9649b679596624b3e58ea693", 100),
    (0, (1500, 1100), 1, "bb18cef3407e8678e683bb1937d14067988e5cd20c6eac5f783103f157a1f50e", 100),
    (1, (1500, 1100), 1, "673966dcb772a66498a69a666196a94725d9a21b9649b659596624b3e58ea693", 100),
    (0, (300, 2000), 1, "bb18cef3407e867ae683bb1927d14066988e5cd21c6eac5f781103f157a9f50e", 100),
    (1, (300, 2000), 1, "67b966dcb672a66498a69a666196a94725d9a21b9649b659596624b3e58ea693", 100),
    (0, (500, 5000), 1, "3f18cef3407e8678e683bb1937d14067188e5cd20c6eac5f783103f157a3f50e", 100),
    (1, (500, 5000), 1, "673966dcb772a66498e69a666196a94725d9a21b9649a659596624b3e58ea693", 100),
    (0, (640, 427), 0.1, "bf18cef3407e8678e6833b1937d14066988e5cd2046eac5df83103f157abf50e", 22),
    (1, (640, 427), 0.1, "673966dcb772a66498a69a666196a94765d9a21b9649a659596624b3e58ea693", 14),
    (0, (90, 70), 0.1, "2b18def3407e8678e487bb1937d14166188e5af29c6eac5ff81103f157a1f10e", 21),
    (1, (90, 70), 0.1, "e63964dcb676a63c19a69a677192a94725cca21b9649a659596724b3e58ea693", 14),
    (0, (257, 385), 0.1, "bf18cef3407e867ae6833b1937d14066988c5cd21c6eac5d781103f157abf50e", 19),
    (1, (257, 385), 0.1, "67b966dcb672a66499a69a666196a9472599a21b9649a679596624b3e58ea693", 12),
    (0, (1500, 1100), 0.1, "bb18cef3407e8678e683bb1937d14167988e5cd2046eac5df83103f157a1f50e", 23),
    (1, (1500, 1100), 0.1, "673966dcb772a66498b69a666196a94725d9a21b9649a659596624b3e58ea693", 15),
    (0, (300, 2000), 0.1, "bb18cee3407e867ae683bb1937d14066988e5cd21c6eac5df81103f157a9f50e", 22),
    (1, (300, 2000), 0.1, "67b966dcb672a66498b69a666196a94725d9a21b9649a659596624b3e58ea693", 14),
    (0, (500, 5000), 0.1, "3f18cef3407e8678e483bb1937d14167188e5cd21c6eac5d783103f157a3f50e", 23),
    (1, (500, 5000), 0.1, "673966dcb772a66498e69a666196a94725d9a21b9649a659596624b3e58ea693", 15),
]


def distance(found, hash, quality):
    assert abs(found.quality - quality) <= 2
    return (int(found.hash, 16) ^ int(hash, 16)).bit_count()


@pytest.mark.parametrize(("photo", "size", "contrast", "hash", "quality"), PHOTOS)
def test_hash_and_quality_are_those_of_metas_code(photo, size, contrast, hash, quality):
    pixels = (load_sample_images().images[photo] * contrast).astype(np.uint8)
    found = pdq_of(np.asarray(Image.fromarray(pixels).resize(size)))
    assert distance(found, hash, quality) <= (4 if contrast == 1 else 10)


def test_a_plain_picture_has_no_quality():
    assert pdq_of(np.full((1, 1, 3), 200, np.uint8)).quality == 0


@pytest.mark.parametrize(
    ("text", "hash", "quality"),
    [
        ("", "667e07e683838383667e647e9999999399b27cc97c09fc197c1964c966c18376", 41),
        (CAPTION, "667687f68b818b86667e667ed991999199b17cc97c097c19741166c167c18376", 68),
    ],
)
def test_a_post_is_hashed_whole_and_the_hash_is_stored(read, text, hash, quality):
    image = Image.new("RGB", (3000, 2200), "white")
    image.paste(write_on(scene((1500, 1000)), text, (750, 500), 90), (300, 200))
    features = read(encode(image, "JPEG"))
    assert distance(Features.from_bytes(features.to_bytes()).pdq, hash, quality) <= 10
