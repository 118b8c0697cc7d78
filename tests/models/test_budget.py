"""One post's work and memory are bounded, and what is left out is named."""

import struct
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from pictures import CAPTION, LINES, animation, card, encode, scene, write_on
from PIL import Image, ImageFile

from memetag.models import extraction
from memetag.models.budget import Budget, Heavy
from memetag.models.errors import BadPost
from memetag.models.images import decoding
from memetag.models.images.decoding import pictures
from memetag.models.job import Job
from memetag.models.ocr.reader import Ocr
from memetag.models.post import Content

LONG_TEXT = " ".join(f"word{n}" for n in range(2000))


def assess(pipeline, image, text=None, lane="any"):
    return pipeline.assess([Job(content=Content(image=image, overlay_text=text), lane=lane)])[0]


def chunk(kind, body=b""):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png_claiming(side, data):
    return data[:8] + chunk(b"IHDR", struct.pack(">II", side, side) + data[24:29]) + data[33:]


def jpeg_claiming(side, more_scans):
    data = bytearray(encode(scene((16, 16)), "JPEG", progressive=True))
    struct.pack_into(">HH", data, data.find(b"\xff\xc2") + 5, side, side)
    return bytes(data[:-2] + data[data.rfind(b"\xff\xda") : -2] * more_scans + data[-2:])


def test_a_page_under_a_counter_is_searched_read_and_encoded_once(runtime, ocr, clip):
    work = Counter()

    def counted(name, network):
        def run(inputs):
            work[name] += sum(x.size for x in inputs)
            return network(inputs)

        return run

    networks = {
        name: counted(name, getattr(ocr._networks, name)) for name in ("detector", "first_reader")
    }
    ocr = Ocr(replace(ocr._networks, **networks))
    encoder = replace(clip.text, network=counted("text", clip.text.network))
    page = "\n".join(f"{LINES[n % 2]} {n}" for n in range(44))
    still = card(page, (420, 1300), font=18, at=(210, 680))
    frames = [write_on(still.copy(), f"tick {n}", (210, 20), 24) for n in range(2, 6)]

    def features(frames):
        post = extraction.Extraction(Content(image=animation(frames, "GIF")), runtime)
        return post.encoded(post.read(ocr, ()), range(len(frames)), [encoder])

    first = features(frames[:1])
    once = work.copy()
    work.clear()
    found = features(frames)
    assert [f.text for f in found.frames[:-1]] == [
        first.text.replace("tick 2", f"tick {n}") for n in range(2, 6)
    ]
    assert {name: work[name] < 2 * once[name] for name in once} == dict.fromkeys(once, True)


@pytest.mark.parametrize("y", [40, 150, 196, 215, 400])
def test_words_that_appear_beside_unchanged_lines_are_read_and_none_twice(pipeline, y):
    still = write_on(scene((640, 440)), CAPTION, (160, 200), 24)
    later = write_on(still.copy(), "a late remark", (490, y), 24)
    frame = assess(pipeline, animation([still, later], "PNG")).features.frames[1]
    assert sorted(frame.text.split()) == sorted(f"{CAPTION} a late remark".split())


def test_text_past_the_encoders_budget_is_named(pipeline, monkeypatch):
    monkeypatch.setattr(extraction, "TEXT_SECONDS", 0.2)
    assessment = assess(pipeline, encode(card()), LONG_TEXT[:3000]).assessment
    assert (assessment.text, assessment.unexamined) == (LONG_TEXT[:3000].strip(), ("text",))


def test_text_past_a_detectors_budget_is_named(stored_pipeline, monkeypatch):
    # Its tokenizer knows one word, and no two windows may be alike.
    text = " ".join(np.random.default_rng(0).choice(["rude", "kind"], 120))
    assert not assess(stored_pipeline, encode(card()), text).assessment.unexamined
    monkeypatch.setattr("memetag.models.pipeline.DETECTOR_SECONDS", 0.02)
    assessment = assess(stored_pipeline, encode(card()), text).assessment
    assert assessment.unexamined == ("text",)
    assert "hate_speech" in assessment.scores


def test_the_end_of_a_strip_past_the_budget_is_named(pipeline, monkeypatch):
    monkeypatch.setattr(extraction, "Budget", partial(Budget, seconds=0.5))
    strip = write_on(write_on(scene((400, 6000)), "near", (200, 99), 30), "far", (200, 5900), 30)
    assessment = assess(pipeline, encode(strip, "JPEG")).assessment
    assert (assessment.text, assessment.unexamined) == ("near", ("area",))


def test_repeated_frames_count_towards_the_budget():
    budget = Budget(seconds=0.1)
    data = animation([scene((24, 16), n % 2) for n in range(100)], "GIF")
    assert len(list(pictures(data, budget=budget))) == 2
    assert budget.unexamined == {"frames"}


def test_only_heavy_posts_leave_the_light_lane(pipeline):
    assert assess(pipeline, encode(card()), lane="light").assessment.text == CAPTION
    assert isinstance(assess(pipeline, encode(card()), LONG_TEXT, lane="light"), Heavy)
    assert assess(pipeline, encode(card()), lane="heavy").assessment.text == CAPTION


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (png_claiming(10_000, encode(card())), "heavy"),
        (animation([scene((24, 16), n) for n in range(60)], "GIF"), "heavy"),
        (
            png_claiming(10_000, animation([scene((8, 8), n) for n in (0, 1)], "PNG")),
            "too_many_pixels",
        ),
        (jpeg_claiming(10_000, more_scans=400), "too_many_pixels"),
    ],
    ids=["large", "many frames", "large animation", "large with many scans"],
)
def test_the_header_tells_the_cost(data, code, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(BadPost) as caught:
        next(pictures(data, budget=Budget(light=True)))
    assert caught.value.code == code


@pytest.mark.slow
def test_a_file_of_a_million_chunks_is_refused():
    data = encode(card())
    with pytest.raises(BadPost, match="too many chunks"):
        next(pictures(data[:33] + chunk(b"aBCd") * 1_000_000 + data[33:]))


def test_large_images_wait_for_memory_and_small_ones_do_not():
    large = encode(Image.new("1", (9000, 9000)))
    first = pictures(large)
    next(first)
    with ThreadPoolExecutor(2) as threads:
        try:
            second = threads.submit(list, pictures(large))
            assert threads.submit(list, pictures(encode(card()))).result(timeout=60)
            assert not wait([second], timeout=1).done
        finally:
            first.close()
        assert second.result(timeout=60)


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_a_large_webp_gives_the_pixels_of_its_png(mode, monkeypatch):
    monkeypatch.setattr(decoding, "_PIXELS_WITH_BORDER", 1_000_000)
    image, exif = scene((2900, 2011)).convert(mode), Image.Exif()
    if mode == "RGBA":
        image.putalpha(scene(image.size, 1).convert("L"))
    exif[0x0112] = 6
    webp = encode(image, "WEBP", lossless=True, method=0, quality=0, exif=exif)
    png = encode(image, compress_level=1, exif=exif)
    for ours, theirs in zip(pictures(webp), pictures(png), strict=True):
        assert ours.shape == (1450, 1006, 3)
        assert np.array_equal(ours, theirs)
