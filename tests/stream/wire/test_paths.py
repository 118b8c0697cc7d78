"""From a platform's own documents to parts and a caption."""

import pytest
from kafka_rig import json_post
from pydantic import ValidationError

from memetag.models.captions import Caption
from memetag.models.errors import BadPost
from memetag.models.post import MAX_PARTS, Content
from memetag.stream.settings import FieldSettings
from memetag.stream.wire.parser import Link, Parser

from .test_parser import ENCODED, IMAGE, parse

A, B = Link(url="a"), Link(url="b")
EACH = {"image_url_path": "media.*.url"}
FIRST = {"image_url_path": "media.0.url"}


def read(document, **paths):
    return parse(json_post(**document), parser=Parser(FieldSettings(**paths)))


@pytest.mark.parametrize(
    ("paths", "document", "parts"),
    [
        ({}, {"image_url": "a", "images": [{"image_url": "b"}]}, [A, B]),
        ({}, {"images": [{"image_url": "a"}], "overlay_text": "not theirs"}, [A]),
        (
            {},
            {"images": [{"image_url": "a", "overlay_text": "x"}, {"image_base64": ENCODED}]},
            [Link(url="a", overlay_text="x"), Content(image=IMAGE)],
        ),
        (EACH, {"media": [{"url": "a"}, {"url": "b"}], "images": ["theirs"]}, [A, B]),
        (EACH, {"media": {"x": {"url": "a"}, "y": {"url": "b"}}}, [A, B]),
        (EACH, {"media": []}, []),
        (FIRST, {"media": []}, []),
        (FIRST, {"media": [{"url": "a"}, {"poll": 1}]}, [A]),
        ({"image_url_path": "p.*.m.*"}, {"p": [{"m": ["a"]}, {}, {"m": []}, {"m": ["b"]}]}, [A, B]),
        (
            {"image_url_path": "urls.*", "overlay_text_path": "texts.*"},
            {"urls": ["a", "b"], "texts": ["", "x"]},
            [A, Link(url="b", overlay_text="x")],
        ),
        (
            EACH | {"image_base64_path": "files.*", "overlay_text_path": "media.*.text"},
            {"files": [ENCODED], "media": [{"url": "a", "text": "x"}]},
            [Content(image=IMAGE), Link(url="a", overlay_text="x")],
        ),
    ],
    ids=range(11),
)
def test_the_parts_are_found_in_order(paths, document, parts):
    post = read(document, **paths)
    assert (list(post.parts), post.unexamined, post.problem) == (parts, (), None)


@pytest.mark.parametrize(
    ("paths", "media", "named"),
    [
        (EACH, [{"link": "a"}], "media.0.url"),
        (EACH, ["a"], "media.0.url"),
        (EACH, "a", "media.*.url"),
        (FIRST, [{"link": "a"}], "media.0.url"),
        ({"image_url_path": "media.url"}, [{"url": "a"}], "media.url"),
        ({"image_url_path": "media"}, ["a"], "image_url"),
    ],
)
def test_a_path_that_does_not_fit_is_an_error_even_beside_a_caption(paths, media, named):
    (part,) = read({"media": media, "caption": "hello"}, **paths).parts
    assert part.code == "invalid_post" and named in part.message


def test_a_bad_part_or_caption_spoils_only_itself():
    images = [{"image_base64": "*"}, {"image_url": 3}, {"image_url": "a"}]
    post = read({"images": images, "caption": {"text": "hello"}})
    assert [type(piece) for piece in (*post.parts, post.caption)] == [BadPost] * 2 + [Link, BadPost]


def test_images_that_are_left_out_are_named():
    one = read({"media": [{"url": "a"}, {"url": "b"}]}, **FIRST)
    full, over = (read({"media": [{"url": "a"}] * (MAX_PARTS + n)}, **EACH) for n in (0, 1))
    assert (one.parts, len(over.parts)) == ([A], MAX_PARTS)
    assert [post.unexamined for post in (one, full, over)] == [("parts",), (), ("parts",)]


def test_a_caption_is_enough_for_a_post_and_a_blank_one_is_not():
    post = read({"upload": {"text": " hello "}}, **EACH, caption_path="upload.text")
    assert (post.parts, post.caption) == ([], Caption(text="hello"))
    assert read({"caption": " "}).problem.code == "invalid_post"


@pytest.mark.parametrize(
    "paths",
    [
        *(
            {"image_url_path": path}
            for path in ["", "a..b", "a.", "$.a", "/a/b", "a[0].b", "a[*]", "a.*b", "a.-1", "a. b"]
        ),
        {"caption_path": "texts.*"},
        {"overlay_text_path": "media.*.text"},
    ],
)
def test_a_malformed_path_is_refused(paths):
    with pytest.raises(ValidationError):
        FieldSettings(**paths)
