"""Odd records, compression and dead letters, through one worker."""

import json
import random

import pytest
from kafka_rig import Rig, json_post, until

from memetag.models.post import MAX_IMAGE_BYTES


@pytest.fixture(scope="module")
def rig(stack, stand_in):
    small = {"dead_letters": {"max.message.bytes": "100000"}}
    with Rig(stack, environment=stand_in, configs=small) as rig:
        rig.worker().ready()
        yield rig


def letter_for(rig, verdict):
    """The last dead letter with the verdict's source, and its headers."""
    source = {f"memetag.source.{k}": str(v).encode() for k, v in verdict["source"].items()}
    letters = [(letter, dict(letter.headers())) for letter in rig.all_records("dead_letters")]
    return [found for found in letters if source.items() <= found[1].items()][-1]


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
def test_compressed_posts_are_read(rig, codec):
    producer = rig.new_producer(**{"compression.type": codec, "linger.ms": 100})
    ids = [f"{codec}-{n}" for n in range(5)]
    for id in ids:
        producer.produce(rig.topics["posts"], id.encode().ljust(5000), id, partition=0)
    producer.flush()
    assert [verdict["text"].strip() for verdict in rig.wait(*ids)] == ids


@pytest.mark.parametrize("codec", ["none", "zstd"])
def test_keys_and_headers_that_are_not_utf8_stop_nothing(rig, codec):
    producer = rig.new_producer(**{"compression.type": codec, "linger.ms": 200})
    headers = [(b"\xff\xfe", b"name"), ("post_id", b"\xff"), ("metadata", None)]
    topic = rig.topics["posts"]
    producer.produce(topic, b"image", f"before-{codec}", partition=0)
    producer.produce(topic, b"image", b"\xff" + codec.encode(), partition=0, headers=headers)
    producer.produce(topic, b"corrupt", f"after-{codec}", partition=0, headers=headers)
    producer.flush()
    ids = [f"before-{codec}", f"\\xff{codec}", f"after-{codec}"]
    verdicts = rig.wait(*ids)
    assert [v["decision"] for v in verdicts] == ["allow", "allow", "error"]
    assert verdicts[1]["post_id"] == "\\xff"
    assert [len(rig.verdicts()[id]) for id in ids] == [1, 1, 1]


@pytest.mark.parametrize(
    ("value", "code"),
    [
        (None, "empty_image"),
        (b"", "empty_image"),
        (b'{"id": ', "invalid_json"),
        (b'{"image_base64": "*"}', "invalid_base64"),
        (b'{"image_url": "https://unlisted.invalid/a"}', "url_not_allowed"),
    ],
)
def test_a_bad_record_is_an_error_flagged_and_dead_lettered_as_it_came(rig, value, code):
    verdict = rig.judge(value, headers={"trace": b"t1"})
    assert (verdict["decision"], verdict["error"]["code"]) == ("error", code)
    assert verdict in [json.loads(record.value()) for record in rig.all_records("flagged")]
    letter, headers = letter_for(rig, verdict)
    assert (letter.key(), letter.value()) == (verdict["id"].encode(), value)
    assert (headers["memetag.error.code"], headers["trace"]) == (code.encode(), b"t1")


def test_a_record_with_neither_key_nor_value_is_named_by_its_position(rig):
    offset = rig.judge(b"image", partition=2)["source"]["offset"]
    rig.post(None, None, partition=2)
    (verdict,) = rig.wait(f"{rig.topics['posts']}:2:{offset + 1}")
    assert letter_for(rig, verdict)[0].key() is None


def test_only_verdicts_that_need_someone_are_flagged(rig):
    fine, harmful = rig.judge(b"fine"), rig.judge(b"harm")
    flagged = {record.key().decode() for record in rig.all_records("flagged")}
    assert (fine["id"] in flagged, harmful["id"] in flagged) == (False, True)


def test_a_poster_cannot_forge_a_source(rig):
    forged = {"memetag.source.topic": "x", "memetag.source.partition": "0"}
    verdict = rig.judge(b"corrupt", headers={**forged, "memetag.source.offset": "0"})
    assert verdict["source"]["topic"] == rig.topics["posts"]
    assert ("memetag.source.topic", b"x") not in letter_for(rig, verdict)[0].headers()


def test_the_largest_image_is_judged_in_both_formats_and_one_byte_more_is_not(rig):
    image = b"large".ljust(40) + random.Random(0).randbytes(MAX_IMAGE_BYTES - 40)
    raw, encoded = rig.judge(image), rig.judge(json_post(image))
    assert (raw["decision"], encoded["sha256"]) == ("allow", raw["sha256"])
    assert rig.judge(image + b"!")["error"]["code"] == "too_large"


def test_dead_letters_are_listed_and_replayed_even_from_a_pointer(rig, run_memetag):
    rig.post("small\x1b[2J", b"corrupt", headers={"post_id": b"p"})
    rig.post("big", b"corrupt ".ljust(200_000, b"x"))
    small, big = rig.wait("small\x1b[2J", "big")
    letter, headers = letter_for(rig, big)
    assert (letter.key(), letter.value(), headers["memetag.pointer"]) == (b"big", b"", b"true")

    chosen = [*rig.flags(), "--id=big", f"--id={small['id']}", "--code=corrupt_image"]
    listed = run_memetag("dead-letters", "list", *chosen).stdout
    assert len(listed.splitlines()) == 2
    assert "small" in listed and "\x1b" not in listed
    assert run_memetag("dead-letters", "list", *chosen, "--since=2999-01-01").stdout == ""

    for times in (2, 3):  # the second time, each post has two letters
        replay = run_memetag("dead-letters", "replay", *chosen)
        assert (replay.returncode, replay.stderr.split()[:4]) == (0, ["Replayed", "2", "of", "2"])
        for first in (small, big):
            until(lambda id=first["id"], times=times: len(rig.verdicts()[id]) == times)
            again = rig.verdicts()[first["id"]][-1]
            assert again == first | {"judged_at": again["judged_at"]}


def test_a_pointer_whose_original_is_gone_is_reported(rig, run_memetag):
    verdict = rig.judge(b"corrupt ".ljust(200_000, b"y"), partition=1)
    rig.delete_before(1, verdict["source"]["offset"] + 1)
    replay = run_memetag("dead-letters", "replay", *rig.flags(), f"--id={verdict['id']}")
    assert replay.returncode == 1
    assert "the original is no longer at" in replay.stderr
