import base64
import hashlib
import json

import pytest

from memetag.models.errors import DataError
from memetag.trainer.data.datasets import read_datasets
from memetag.trainer.data.samples import content_of


def record(image, decision, hour=None, *, inline=False, **fields):
    if inline:
        fields["image_base64"] = base64.b64encode(image).decode()
    else:
        fields["sha256"] = hashlib.sha256(image).hexdigest()
    return {"decision": decision, "decided_at": hour and f"2027-01-02T{hour}:00Z", **fields}


def write(file, *records):
    file.write_text("\ufeff" + "".join(f"{json.dumps(r)}\r\n\r\n" for r in records), "utf-8")
    return file


def labels(*arguments):
    return {content_of(e).image: (e.harmful, dict(e.tasks)) for e in read_datasets(*arguments)}


def test_the_latest_label_of_each_image_is_used_and_gone_ones_are_named(tmp_path, caplog):
    (tmp_path / "uploads" / "deep").mkdir(parents=True)
    (tmp_path / "uploads" / "deep" / "any name").write_bytes(b"on disk")
    first = write(
        tmp_path / "first.jsonl",
        record(b"inline", "allow", 10, inline=True),
        record(b"on disk", "allow", 12, labels={"target": "individual"}),
        record(b"deleted", "block"),
        record(b"undated", "block", inline=True),
        record(b"undated", "allow"),
        record(b"unsure", "review"),
    )
    second = write(
        tmp_path / "second.jsonl",
        record(b"inline", "block", 11, labels={"Target": "Community"}),
        record(b"on disk", "block", 11),
    )
    assert labels([first, second], [tmp_path / "uploads"]) == {
        b"inline": (True, {"target": "community"}),
        b"on disk": (False, {}),
        b"undated": (False, {}),
    }
    assert f"first.jsonl:5: the image {hashlib.sha256(b'deleted').hexdigest()}" in caplog.text
    assert "first.jsonl:11: decision" in caplog.text


def test_at_one_moment_a_block_wins_as_in_the_bank(tmp_path):
    both = [record(b"a", decision, "00", inline=True) for decision in ("block", "allow")]
    for order in (both, both[::-1]):
        assert labels([write(tmp_path / "feedback.jsonl", *order)]) == {b"a": (True, {})}


def test_of_two_blocks_at_one_moment_the_order_of_rows_does_not_decide(tmp_path):
    both = [record(b"a", "block", "00", inline=True, labels={"target": name}) for name in "xy"]
    for order in (both, both[::-1]):
        assert labels([write(tmp_path / "feedback.jsonl", *order)])[b"a"][1] == {"target": "y"}


@pytest.fixture
def data(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.png").write_bytes(name.encode())
    (tmp_path / "memes.csv").write_text("image,label,split\na.png,0,test\nb.png,0,train\n")
    return tmp_path


def test_a_decision_corrects_other_data_and_keeps_its_split(data):
    write(data / "feedback.jsonl", record(b"a", "block"), record(b"b", "block", overlay_text="x"))
    assert [(e.image.name, e.text, e.harmful, e.split) for e in read_datasets([data])] == [
        ("a.png", None, True, "test"),
        ("b.png", None, False, "train"),
        ("b.png", "x", True, None),
    ]


def test_a_scans_output_beside_the_data_is_not_taken_for_feedback(data):
    write(data / "scan.jsonl", record(b"a", "block", verdict_id="9f2c"))
    assert labels([data]) == {b"a": (False, {}), b"b": (False, {})}


def test_feedback_with_no_images_names_the_way_out(tmp_path):
    with pytest.raises(DataError, match="--images"):
        read_datasets([write(tmp_path / "feedback.jsonl", record(b"a", "block"))])


def captions(file):
    return {(content_of(e).image, e.text): e.harmful for e in read_datasets([file])}


def test_each_caption_of_a_picture_is_an_example(tmp_path):
    file = write(
        tmp_path / "feedback.jsonl",
        record(b"a", "block", 10, overlay_text="bad", inline=True),
        record(b"a", "block", 10, overlay_text="so  so"),
        record(b"a", "allow", 11, overlay_text="so so"),
        record(b"a", "allow", 12),
    )
    assert captions(file) == {(b"a", "bad"): True, (b"a", "so so"): False, (b"a", None): False}


def test_a_block_of_the_bare_picture_overrules_captions_that_were_allowed_before(tmp_path):
    file = write(
        tmp_path / "feedback.jsonl",
        record(b"a", "allow", 12, overlay_text="after"),
        record(b"a", "block", 11, inline=True),
        record(b"a", "allow", 10, overlay_text="before"),
    )
    assert captions(file) == {(b"a", None): True, (b"a", "after"): False}


def test_a_decision_keeps_the_scores_labels_unless_it_overrules_the_row(data):
    (data / "memes.csv").write_text("image,label\na.png,hate\nb.png,hate\n")
    write(data / "feedback.jsonl", record(b"a", "block"), record(b"b", "allow"))
    assert [e.scores for e in read_datasets([data])] == [{"hate_speech": 1}, {}]


def test_a_decision_on_words_that_are_not_given_does_not_label_the_bare_picture(tmp_path, caplog):
    file = write(
        tmp_path / "feedback.jsonl",
        record(b"template", "allow", 10, inline=True),
        record(b"template", "block", 11, overlay_sha256="a" * 64),
    )
    assert labels([file]) == {b"template": (False, {})}
    assert "hash of its overlay_text" in caplog.text


def test_a_withdrawn_decision_teaches_nothing(tmp_path):
    file = write(
        tmp_path / "feedback.jsonl",
        record(b"a", "withdraw", 11),
        record(b"a", "block", 10, inline=True),
        record(b"a", "block", 10, overlay_text="before"),
        record(b"a", "block", 12, overlay_text="after"),
        record(b"b", "block", 10, inline=True),
        record(b"b", "allow", 11, overlay_text="words"),
        record(b"b", "withdraw", 12, overlay_sha256=hashlib.sha256(b"words").hexdigest()),
    )
    assert captions(file) == {(b"a", "after"): True, (b"b", None): True}
