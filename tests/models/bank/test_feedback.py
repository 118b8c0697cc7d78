import base64
import hashlib
import json
from datetime import UTC, datetime

import pytest

from memetag.models.assessment import Assessment, Pdq
from memetag.models.bank.entry import Removal
from memetag.models.bank.feedback import Feedback
from memetag.models.bank.lists import read_pdq_list
from memetag.models.bank.packing import NAME
from memetag.models.errors import BadPost, DataError
from memetag.models.judge import Judge
from memetag.models.policy import Policy
from memetag.models.post import Content, Envelope

NOON = datetime(2027, 1, 2, 12, tzinfo=UTC)
SHA256, INLINE = hashlib.sha256(b"image").hexdigest(), base64.b64encode(b"image").decode()
A, B = "1a" * 32, "2b" * 32
EMBEDDING = NAME + base64.b64encode(bytes(range(64))).decode()
SEEN = Assessment(text="words", pdq=Pdq(hash=A, quality=80), embedding=EMBEDDING)


def parse(**fields):
    return Feedback.parse(json.dumps({"sha256": SHA256, "decision": "block"} | fields).encode())


def test_an_image_or_its_hash_names_the_same_entry():
    records = [
        parse(sha256=f" {SHA256.upper()}", decision="Block", labels=None, decided_at=""),
        parse(sha256=None, image_base64=f"data:image/png;base64,{INLINE}"),
    ]
    first, second = (record.entry(NOON).completed(SEEN.pdq, SEEN.text) for record in records)
    assert first == second
    assert (first.key, first.pdq, first.text, first.decided_at) == (SHA256, A, "words", NOON)


def test_a_verdict_with_its_decision_changed_is_feedback():
    judge = Judge(model="m", policy=Policy(review={}, block={}))
    verdict = judge.verdict(Envelope(id="a"), Content(image=b"image"), SEEN).model_dump(mode="json")
    sent_back = parse(**verdict | {"decision": "block", "labels": {"target": "a guess"}})
    assert sent_back.entry(NOON) == parse().entry(NOON).completed(SEEN.pdq, SEEN.text, EMBEDDING)
    assert not sent_back.entry(NOON).is_incomplete


@pytest.mark.parametrize("caption", [{}, {"overlay_text": "a  b"}, {"overlay_sha256": B}])
def test_a_withdrawal_names_the_entry_that_the_decision_made(caption):
    removal = Removal(removed=parse(**caption).entry(NOON).key, decided_at=NOON)
    assert parse(decision="Withdraw", **caption).entry(NOON) == removal


def test_a_reason_of_any_form_is_taken():
    assert [parse(reason=r).reason for r in (None, 7, "x" * 5000)] == [None, "7", "x" * 1000]


def test_a_plain_picture_and_an_allow_keep_no_hash():
    assert parse(pdq=A, pdq_quality=49).entry(NOON).pdq is None
    assert parse().entry(NOON).completed(Pdq(hash=A, quality=49), "").pdq is None
    assert parse(decision="allow", pdq=A).entry(NOON).pdq is None


@pytest.mark.parametrize("sent", [None, datetime(2999, 1, 1, tzinfo=UTC)])
def test_with_no_usable_timestamp_only_decided_at_dates_a_record(sent):
    assert parse(decided_at="2020-01-01").dated(sent) == datetime(2020, 1, 1, tzinfo=UTC)
    for record in (parse(), parse(decided_at="2999-01-01")):
        with pytest.raises(BadPost, match="clock"):
            record.dated(sent)


@pytest.mark.parametrize(
    ("written", "hour"),
    [
        ("2027-01-02T10:00:00+02:00", 8),
        ("2027-01-02 10:00", 10),
        (NOON.timestamp() * 1000 - 3_600_000, 11),
        ("2999-01-01T00:00:00Z", 12),
    ],
)
def test_times(written, hour):
    assert parse(decided_at=written).entry(NOON).decided_at == NOON.replace(hour=hour)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"decision": "review"}, "decision: Input should be 'allow', 'block' or"),
        ({"sha256": None}, "neither sha256 nor image_base64"),
        ({"sha256": "abc"}, "sha256"),
        ({"sha256": A, "image_base64": INLINE}, "not that of image_base64"),
        ({"image_base64": "!"}, "not valid base64"),
        ({"decided_at": "0001-01-01T00:00:00+10:00"}, "year"),
        ({"decided_at": "1970-01-01T00:00:00+10:00"}, "year"),
        ({"text": "\ud800"}, "JSON"),
    ],
)
def test_a_bad_record_is_told_why(fields, cause):
    with pytest.raises(BadPost, match=cause):
        parse(**fields)


def listed(tmp_path, text):
    (tmp_path / "list").write_text(text, encoding="utf-8")
    return read_pdq_list(tmp_path / "list")


@pytest.mark.parametrize(
    ("text", "too_plain"),
    [
        (f"\ufeffShared hashes\r\n# {B}\r\n\r\n{A.upper()}\r\n{A}\r\n", 0),
        (f"pdq {A}\n", 0),
        (f"{A},100,{B}.jpg\n{B},49,plain.jpg\n", 1),
        (f"hash={A},norm=128,quality=50,filename=a\nhash={B},quality=7,filename=b\n", 1),
        (f"SHA256;PDQ Hash;Quality\n{B};{A};90\n;;\n{A};{B};10\n", 1),
        (f'{{"pdq": "{A}", "quality": 90}}\n{{"pdq": "{B}", "quality": 9}}\n', 1),
    ],
)
def test_lists_of_hashes(tmp_path, text, too_plain):
    found = listed(tmp_path, text)
    assert ([e.key for e in found.entries(NOON)], found.too_plain) == ([f"pdq:{A}"], too_plain)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{A}\n{B[:-1]}\n", ":2: a PDQ hash is 64"),
        (f"{A}\n1.23457E+63\n", ":2: a PDQ hash is 64"),
        (f"{A} {B}\n", ":1: the line has several"),
        (f"sha256,note\n{A},x\n", ":2: the row has no `pdq` column"),
        ("nothing here\n", "no PDQ hashes"),
    ],
)
def test_a_bad_list_is_refused_whole(tmp_path, text, cause):
    with pytest.raises(DataError, match=cause):
        listed(tmp_path, text)
