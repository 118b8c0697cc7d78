import asyncio
import base64
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kafka_rig import json_post

from memetag.models.assessment import Assessment
from memetag.models.judge import Judge
from memetag.models.policy import Policy
from memetag.models.post import MAX_IMAGE_BYTES, MAX_TEXT_CHARS, Content, Source
from memetag.models.verdict import Verdict
from memetag.stream.settings import MAX_RECORD_BYTES, FieldSettings
from memetag.stream.wire import parser as wire
from memetag.stream.wire.records import History, Record, moment

IMAGE = random.Random(0).randbytes(400)
ENCODED = base64.b64encode(IMAGE).decode()
PARSER = wire.Parser(FieldSettings())
seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)


def record(value, key=None, headers=()):
    source = Source(topic="posts", partition=3, offset=812)
    return Record(source=source, posted_at=None, key=key, value=value, headers=headers)


def parse(*arguments, parser=PARSER):
    return asyncio.run(parser.parse(record(*arguments)))


def body(post):
    """The one part of a post, or why it has none."""
    (only,) = post.parts or [post.problem]
    return only


def test_a_raw_post_has_its_fields_in_headers():
    headers = [("post_id", b"p1"), ("metadata", b'{"user": 7}'), ("other", None)]
    post = parse(IMAGE, b"img-1", headers)
    assert body(post) == Content(image=IMAGE)
    envelope = post.envelope
    assert (envelope.id, envelope.post_id, envelope.metadata) == ("img-1", "p1", {"user": 7})


def test_the_id_falls_back_to_the_key_and_then_the_position():
    assert parse(json_post(IMAGE, id="own"), b"key").envelope.id == "own"
    assert parse(json_post(IMAGE, id=0), b"key").envelope.id == "0"
    assert parse(json_post(IMAGE, id=None), b"key").envelope.id == "key"
    assert parse(json_post(IMAGE)).envelope.id == "posts:3:812"
    assert parse(IMAGE, b"\xff\x00").envelope.id != parse(IMAGE, b"\xfe\x00").envelope.id


@pytest.mark.parametrize(
    "value",
    [
        json_post(IMAGE, id=2**63 + 1, unknown={"a": [1]}, image_url=None, overlay_text=" "),
        b"\xef\xbb\xbf\r\n " + json_post(IMAGE),
        json_post(image_base64=base64.encodebytes(IMAGE).decode().replace("\n", "\r\n")),
        b'{"image_base64": "' + base64.encodebytes(IMAGE) + b'"}',
        json_post(image_base64=base64.urlsafe_b64encode(IMAGE).decode().rstrip("=")),
        json_post(image_base64=f"data:image/jpeg;base64,{ENCODED}"),
        json_post(image_url=f"data:image/png;name=a;base64,{ENCODED}", image_base64=""),
        json_post(IMAGE, image_url="https://cdn.example/a.png"),
        json_post(IMAGE).replace(b"/", b"\\/"),
    ],
    ids=range(9),
)
def test_json_as_real_producers_write_it(value):
    assert body(parse(value)) == Content(image=IMAGE)


def test_what_a_verdict_cannot_hold_is_replaced():
    post = parse(json_post(IMAGE, overlay_text="cut \ud83d", metadata={"a": float("nan")}))
    assert body(post).overlay_text == "cut ?"
    assert post.envelope.metadata == {"a": None}


def test_fields_are_found_at_their_paths():
    parser = wire.Parser(FieldSettings(id_path="event.id", image_url_path="media.1.src"))
    value = json_post(id="wrong", event={"id": 5}, media=[{}, {"src": "https://cdn.example/a"}])
    post = parse(value, parser=parser)
    assert (post.envelope.id, body(post).url) == ("5", "https://cdn.example/a")
    assert "media.1.src" in parse(json_post(other=[]), parser=parser).problem.message


def nested(depth):
    return json_post(IMAGE)[:-1] + b', "metadata": ' + b'{"a":' * depth + b"1" + b"}" * (depth + 1)


BAD = {
    "tombstone": (lambda: None, "empty_image"),
    "empty": (lambda: b"", "empty_image"),
    "cut short": (lambda: json_post(IMAGE)[:-9], "invalid_json"),
    "not UTF-8": (lambda: b'{"id": "\xff"}', "invalid_json"),
    "long number": (lambda: b'{"id": ' + b"9" * 5000 + b"}", "invalid_json"),
    "deep": (lambda: nested(wire.MAX_JSON_DEPTH), "invalid_json"),
    "very deep": (lambda: b"[" * 90_000, "invalid_json"),
    "many values": (lambda: b"[" + b"[]," * 10**6 + b"1]", "invalid_json"),
    "a list": (lambda: b"[1]", "invalid_post"),
    "no image": (lambda: json_post(id="a"), "invalid_post"),
    "id is an object": (lambda: json_post(IMAGE, id={}), "invalid_post"),
    "long id": (lambda: json_post(IMAGE, id="a" * (wire.MAX_ID_CHARS + 1)), "invalid_post"),
    "metadata is text": (lambda: json_post(IMAGE, metadata="a"), "invalid_post"),
    "large metadata": (lambda: json_post(IMAGE, metadata={"a": "a" * 2**20}), "invalid_post"),
    "base64": (lambda: json_post(image_base64="not*base64"), "invalid_base64"),
    "base64 too short": (lambda: json_post(image_base64="abcde"), "invalid_base64"),
    "text": (lambda: json_post(IMAGE, overlay_text="a" * (MAX_TEXT_CHARS + 1)), "text_too_long"),
    "long URL": (lambda: json_post(image_url="a" * (wire.MAX_URL_CHARS + 1)), "invalid_url"),
    "large raw": (lambda: bytes(MAX_IMAGE_BYTES + 1), "too_large"),
    "large base64": (lambda: json_post(bytes(MAX_IMAGE_BYTES + 1)), "too_large"),
    "large JSON": (lambda: b"{" + bytes(MAX_RECORD_BYTES), "too_large"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_post_is_named_and_keeps_an_id(case):
    value, code = BAD[case]
    post = parse(value(), b"key")
    assert body(post).code == code
    assert 0 < len(post.envelope.id) < 20


def test_a_bad_post_keeps_its_own_envelope():
    envelope = parse(json_post(id=7, post_id="p", metadata={"a": 1}, image_base64="*")).envelope
    assert (envelope.id, envelope.post_id, envelope.metadata) == ("7", "p", {"a": 1})


@pytest.mark.parametrize("value", [IMAGE, json_post(IMAGE, id="key")], ids=["raw", "json"])
@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("metadata", b"user=7"),
        ("metadata", b"[7]"),
        ("metadata", b"\xff"),
        ("metadata", json_post(a="a" * wire.MAX_METADATA_BYTES)),
        ("post_id", b"p" * (wire.MAX_ID_CHARS + 1)),
    ],
    ids=range(5),
)
def test_a_bad_header_is_left_out_and_its_post_is_judged(value, name, header, caplog):
    post = parse(value, b"key", [("post_id", b"p"), ("metadata", b'{"a": 1}'), (name, header)])
    assert (body(post), post.envelope.id) == (Content(image=IMAGE), "key")
    kept = ("p", {}) if name == "metadata" else (None, {"a": 1})
    assert (post.envelope.post_id, post.envelope.metadata) == kept
    assert f"{name} header" in caplog.text


@pytest.mark.parametrize(
    "rest",
    [
        b'"metadata": {"a": "cut sho',
        b'"metadata": {oops}}',
        b'"metadata": "\xff"}',
        b'"metadata": ' + b"9" * 5000 + b"}",
        b'"metadata": ' + b"[" * 70 + b"]" * 70 + b"}",
        b'"metadata": ' + b"[" * 9000 + b"]" * 9000 + b"}",
        b'"metadata": [' + b"1," * wire.MAX_JSON_VALUES + b"1]}",
    ],
    ids=range(7),
)
def test_json_that_is_refused_keeps_the_ids_before_the_fault(rest):
    post = parse(json_post(image_base64=ENCODED * 999, id=17, post_id="p")[:-1] + b", " + rest)
    assert (post.envelope.id, post.envelope.post_id) == ("17", "p")
    assert post.problem.code == "invalid_json"


def test_an_id_that_is_cut_short_or_unusable_gives_way_to_the_key():
    for value in (b'{"id": 12', b'{"id": "ab', json_post(IMAGE, id={})):
        assert parse(value, b"key").envelope.id == "key"


def test_posts_at_the_limits_are_taken():
    largest = random.Random(0).randbytes(MAX_IMAGE_BYTES)
    wrapped = base64.encodebytes(largest).decode().replace("\n", "\r\n")
    assert body(parse(json_post(image_base64=wrapped).replace(b"/", b"\\/"))).image == largest
    assert_has_a_verdict(post := parse(nested(wire.MAX_JSON_DEPTH - 1)))
    assert body(post).image == IMAGE


def test_a_timestamp_that_is_no_date_is_absent():
    assert [moment(-1), moment(None), moment(1_798_876_800 * 10**9)] == [None] * 3
    assert moment(1_798_876_800_120).isoformat() == "2027-01-02T08:00:00.120000+00:00"


def assert_has_a_verdict(post):
    result = post.problem or Assessment()
    judge = Judge(model="m", policy=Policy(review={}, block={}))
    written = judge.verdict(post.envelope, None, result).model_dump_json()
    assert Verdict.model_validate_json(written).id == post.envelope.id != ""


any_text = st.text(st.characters(exclude_categories=()), max_size=20)
any_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | any_text | st.just(ENCODED),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(any_text, inner, max_size=3),
    max_leaves=6,
)
documents = st.dictionaries(st.sampled_from(list(wire.JsonPost.model_fields)), any_json).map(
    lambda document: json.dumps(document).encode()
)
damaged = st.builds(
    lambda value, at, noise: value[: at % len(value)] + noise + value[at % len(value) + 1 :],
    documents,
    st.integers(0),
    st.binary(max_size=3),
)
any_bytes = st.none() | st.binary(max_size=30) | documents | damaged
header_names = st.sampled_from(
    ["post_id", "metadata", *(f"memetag.{f.alias or n}" for n, f in History.model_fields.items())]
)


@seeded
@given(any_bytes, any_bytes, st.lists(st.tuples(header_names, any_bytes | st.just(b"1"))))
def test_any_record_gets_a_verdict(value, key, headers):
    assert_has_a_verdict(parse(value, key, headers))
    history = History.read(record(value, key, headers))
    assert (
        history is None or History.read(record(None, headers=history.headers(headers))) == history
    )
