"""Moderators' decisions, from the feedback topic and the commands to two workers' verdicts."""

import base64
import getpass
import hashlib
import json
import tempfile
import uuid
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import redis
from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition
from kafka_rig import Rig, json_post, until
from typer.testing import CliRunner

from memetag.cli.main import application
from memetag.models.bank.entry import Entry
from memetag.models.bank.history import Event
from memetag.models.errors import SetupError
from memetag.trainer.data.database import FeatureStore

WORDS, OTHER_WORDS = "they ruin our town", "lunch is at noon today"


@pytest.fixture(scope="module")
def rig(stack, stand_in):
    configs = {"verdicts": {"retention.ms": "86400000", "segment.ms": "86400000"}}
    configs["flagged"] = {"retention.ms": "-1"}
    with Rig(stack, partitions=2, environment=stand_in, configs=configs) as rig:
        rig.worker(log_format="json"), rig.worker(log_format="json")

        def both_judge():
            everywhere(rig, b"hello")
            return all(worker.metric("memetag_verdicts_total") for worker in rig.workers)

        until(both_judge)
        yield rig


@pytest.fixture
def memetag(rig):
    def run(*arguments, status=0):
        arguments = [*map(str, arguments), *rig.flags()]
        result = CliRunner().invoke(application(arguments), arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def short_folder():
    """The stand-in reads only 40 letters of an image."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


class Meme:
    def __init__(self, words=WORDS):
        self.picture = uuid.uuid4().hex
        self.image = f"{words}|{self.picture}".encode()
        self.copy = self.image + b"|smaller"
        self.recaptioned = f"{OTHER_WORDS}|{self.picture}".encode()
        self.sha256 = hashlib.sha256(self.image).hexdigest()
        self.pdq = hashlib.sha256(self.picture.encode()).hexdigest()


def everywhere(rig, image):
    """The decisions in the two partitions, and so of the two workers."""
    return {rig.judge(image, partition=n)["decision"] for n in range(2)}


def becomes(rig, image, decision):
    until(lambda: everywhere(rig, image) == {decision}, 60)


def total(rig, name, **labels):
    return sum(worker.metric(name, **labels) for worker in rig.workers)


def send(rig, **fields):
    """Returns when a worker has dealt with it."""
    before = total(rig, "memetag_feedback_total")
    rig.feedback(**fields)
    until(lambda: total(rig, "memetag_feedback_total") > before)


def ago(seconds):
    return (datetime.now(UTC) - timedelta(seconds=seconds)).isoformat()


def feedback_committed(rig):
    asked = [TopicPartition(rig.topics["feedback"], 0)]
    group = ConsumerGroupTopicPartitions(f"{rig.group}.feedback", asked)
    (future,) = rig.admin.list_consumer_group_offsets([group]).values()
    return future.result().topic_partitions[0].offset


def compacted(rig):
    """What compaction would leave."""
    last = {record.key().decode(): record.value() for record in rig.all_records("bank")}
    return {key: value for key, value in last.items() if value is not None}


def test_a_block_by_sha256_takes_the_picture_from_the_cache_and_covers_copies(rig):
    meme = Meme()
    assert everywhere(rig, meme.image) == everywhere(rig, meme.copy) == {"allow"}
    rig.feedback(sha256=meme.sha256, decision="block", moderator="m-1")
    becomes(rig, meme.copy, "block")

    copy = rig.judge(meme.copy)
    assert (copy["cached"], copy["risk"], copy["match"]["kind"]) == (True, 1, "copy")
    assert (copy["match"]["entry"], copy["match"]["moderator"]) == (meme.sha256, "m-1")
    assert everywhere(rig, meme.recaptioned) == {"allow"}
    assert total(rig, "memetag_bank_matches_total", decision="block") >= 2


@pytest.mark.parametrize("overlay_text", [None, OTHER_WORDS])
def test_a_block_of_an_unknown_image_covers_copies_once_it_is_seen(rig, overlay_text):
    meme = Meme()
    send(rig, sha256=meme.sha256, decision="block")
    assert everywhere(rig, meme.copy) == {"allow"}
    becomes(rig, json_post(meme.image, overlay_text=overlay_text), "block")
    becomes(rig, meme.copy, "block")
    assert everywhere(rig, meme.recaptioned) == {"allow"}


def test_reposts_that_come_together_each_meet_the_bank(rig):
    blocked, other = Meme(), Meme()
    rig.judge(other.image)
    rig.feedback(image=blocked.image, decision="block")
    becomes(rig, blocked.copy, "block")
    images = {f"together-{n}": [blocked.copy, other.image, Meme().image][n % 3] for n in range(30)}
    for id, image in images.items():
        rig.post(id, image, partition=0)
    found = [(verdict["decision"], verdict["cached"]) for verdict in rig.wait(*images)]
    assert found == [("block", True), ("allow", True), ("allow", False)] * 10


def test_an_allow_covers_the_same_bytes_only(rig):
    meme = Meme("harm, some say")
    rig.feedback(sha256=meme.sha256, decision="allow")
    becomes(rig, meme.image, "allow")
    assert everywhere(rig, meme.copy) == {"review"}


def test_blocked_bytes_are_blocked_though_they_do_not_decode(rig):
    meme = Meme("corrupt")
    rig.feedback(image=meme.image, decision="block")
    becomes(rig, meme.image, "block")


def test_the_latest_decision_stands_and_is_what_compaction_would_keep(rig):
    meme = Meme()
    send(rig, sha256=meme.sha256, decision="block", decided_at=ago(10))
    becomes(rig, meme.image, "block")
    send(rig, sha256=meme.sha256, decision="allow", decided_at=ago(20))
    assert total(rig, "memetag_feedback_total", result="stale") > 0

    # As a worker would write it that had yet to read the block.
    stale = Entry(sha256=meme.sha256, decision="allow", decided_at=ago(20))
    rig.producer.produce(rig.topics["bank"], stale.to_bytes(), meme.sha256)
    rig.flush()
    until(lambda: json.loads(compacted(rig)[meme.sha256])["decision"] == "block")
    assert everywhere(rig, meme.image) == {"block"}

    send(rig, sha256=meme.sha256, decision="allow", decided_at="2999-01-01T00:00:00Z")
    becomes(rig, meme.image, "allow")
    send(rig, sha256=meme.sha256, decision="block")  # a wrong clock made nothing final
    becomes(rig, meme.image, "block")


def test_no_decision_waits_for_an_image_and_no_commit_passes_one(rig, short_folder):
    go = short_folder / "go"
    slow, queued, urgent = Meme(f"await {go}"), Meme(), Meme()
    rig.judge(urgent.image)
    offset = len(rig.all_records("feedback"))
    for meme in (slow, queued):
        send(rig, image=meme.image, decision="block")
    send(rig, sha256=urgent.sha256, decision="block")
    becomes(rig, urgent.copy, "block")
    assert total(rig, "memetag_feedback_images") == 2
    assert feedback_committed(rig) <= offset

    go.touch()
    becomes(rig, queued.copy, "block")
    until(lambda: feedback_committed(rig) == offset + 3)
    assert total(rig, "memetag_feedback_images") == total(rig, "memetag_feedback_lag") == 0


def test_bad_feedback_is_dead_lettered_and_what_follows_is_applied(rig, memetag):
    meme, bad = Meme(), [b"\xff", None, json_post(sha256="0" * 64, decision="secret")]
    refused = total(rig, "memetag_feedback_total", result="refused")
    logged = [len(worker.log) for worker in rig.workers]
    for n, value in enumerate(bad):
        rig.producer.produce(rig.topics["feedback"], value, f"bad-{n}")
    rig.feedback(sha256=meme.sha256, decision="block")
    becomes(rig, meme.image, "block")
    until(lambda: total(rig, "memetag_feedback_total", result="refused") == refused + 3)

    letters = [r.value() for r in rig.all_records("dead_letters") if r.key().startswith(b"bad-")]
    assert set(letters) == set(bad)
    assert "decision: Input should be" in memetag("dead-letters", "list").stdout
    assert "Replayed 0 of 0" in memetag("dead-letters", "replay", "--code=invalid_feedback").stderr
    log = "".join(worker.log[start:] for worker, start in zip(rig.workers, logged, strict=True))
    lines = [json.loads(line) for line in log.splitlines()]
    refusals = [line for line in lines if line["message"].startswith("Refused feedback")]
    assert {line["topic"] for line in refusals} == {rig.topics["feedback"]}
    assert len({line["offset"] for line in refusals}) == 3
    assert "secret" not in json.dumps(lines)


def test_feedback_with_no_time_that_has_passed_is_refused(rig):
    meme, ahead = Meme(), datetime.now(UTC) + timedelta(minutes=30)
    refused = total(rig, "memetag_feedback_total", result="refused")
    block = json_post(sha256=meme.sha256, decision="block")
    rig.producer.produce(rig.topics["feedback"], block, "x", timestamp=int(ahead.timestamp() * 1e3))
    until(lambda: total(rig, "memetag_feedback_total", result="refused") > refused)
    assert everywhere(rig, meme.image) == {"allow"}


def test_an_allow_covers_the_overlay_text_that_it_is_given(rig, memetag):
    meme = Meme()
    memetag("bank", "add", "allow", meme.sha256, "--overlay-text=harm, some say")
    becomes(rig, json_post(meme.image, overlay_text="harm, some say"), "allow")
    assert everywhere(rig, json_post(meme.image, overlay_text="other harm")) == {"review"}


def exports(memetag, meme):
    rows = map(json.loads, memetag("bank", "export").stdout.splitlines())
    return {row.get("overlay_text"): row for row in rows if row["sha256"] == meme.sha256}


def test_each_caption_of_a_template_has_its_own_decision(rig, memetag):
    meme, harm = Meme("a template"), "harm, some say"
    blocked, allowed = (json_post(meme.image, overlay_text=words) for words in (WORDS, harm))
    rig.judge(blocked)
    send(rig, sha256=meme.sha256, decision="block", overlay_text=WORDS)
    becomes(rig, json_post(meme.copy, overlay_text=WORDS), "block")
    send(rig, image=meme.image, decision="allow", overlay_text=harm)
    becomes(rig, allowed, "allow")
    assert everywhere(rig, blocked) == {"block"}
    assert everywhere(rig, json_post(meme.image, overlay_text=OTHER_WORDS)) == {"allow"}
    rows = exports(memetag, meme)
    assert {words: row["decision"] for words, row in rows.items()} == {
        WORDS: "block",
        harm: "allow",
    }
    assert {base64.b64decode(row["image_base64"]) for row in rows.values()} == {meme.image}

    name = memetag("bank", "add", "block", meme.sha256, "--overlay-text=a third").stdout.strip()
    assert name in memetag("bank", "list").stdout
    memetag("bank", "remove", name)
    memetag("bank", "remove", meme.sha256, f"--overlay-text={harm}")
    assert exports(memetag, meme).keys() == {WORDS}
    memetag("bank", "remove", meme.sha256)
    becomes(rig, blocked, "allow")


def test_a_blocked_caption_covers_copies_once_its_picture_is_seen(rig):
    meme = Meme("a template")
    send(rig, sha256=meme.sha256, decision="block", overlay_text=WORDS)
    becomes(rig, json_post(meme.image, overlay_text=WORDS), "block")
    becomes(rig, f"{WORDS}|{meme.picture}".encode(), "block")
    assert everywhere(rig, meme.image) == {"allow"}


def test_export_finds_the_overlay_text_of_a_version_1_entry(rig, memetag):
    meme, then = Meme(), ago(10)
    old = Entry(sha256=meme.sha256, decision="block", decided_at=then, text=WORDS)
    rig.producer.produce(rig.topics["bank"], old.to_bytes(), meme.sha256)
    send(rig, sha256=meme.sha256, decision="block", overlay_text=WORDS, decided_at=then)
    # The worker of that version wrote no entry for the caption.
    for key in compacted(rig).keys() - {meme.sha256}:
        if key.startswith(meme.sha256):
            rig.producer.produce(rig.topics["bank"], None, key)
    rig.flush()
    assert exports(memetag, meme).keys() == {WORDS}


def test_forget_reaches_every_caption(rig, stack, memetag, tmp_path):
    meme = Meme("a template")
    for words in (None, WORDS, OTHER_WORDS):
        send(rig, sha256=meme.sha256, decision="allow", overlay_text=words)
    on_its_way = {"decision": "block", "overlay_text": "a third", "decided_at": ago(0.01)}
    flags = [f"--redis-url={stack.redis.url}", f"--cache-dir={tmp_path}"]
    assert "from the bank: 3" in memetag("forget", meme.sha256, *flags).stdout
    send(rig, sha256=meme.sha256, decision="allow")
    send(rig, sha256=meme.sha256, **on_its_way)
    assert exports(memetag, meme).keys() == {None}
    until(lambda: not any(b"text" in v for k, v in compacted(rig).items() if meme.sha256 in k))


def test_add_list_export_and_remove(rig, memetag, tmp_path):
    meme, cleared, file = Meme(), Meme(), tmp_path / "meme.png"
    file.write_bytes(meme.image)
    added = memetag("bank", "add", "block", file, "--label=target=town", "--moderator=m\x1b[2J")
    assert added.stdout == f"{meme.sha256}  {file}\n"
    memetag("bank", "add", "allow", cleared.sha256.upper())
    becomes(rig, meme.copy, "block")

    listing = memetag("bank", "list").stdout
    (row,) = (line.split() for line in listing.splitlines() if meme.sha256 in line)
    assert row[1:3] == ["block", "yes"] and "\x1b" not in listing

    def exported():
        return {
            r["sha256"]: r for r in map(json.loads, memetag("bank", "export").stdout.splitlines())
        }

    rows = exported()
    assert base64.b64decode(rows[meme.sha256]["image_base64"]) == meme.image
    assert rows[meme.sha256]["labels"] == {"target": "town"}
    assert rows[cleared.sha256]["decision"] == "allow"

    memetag("bank", "remove", file)
    becomes(rig, meme.copy, "allow")
    assert "no entry" in memetag("bank", "remove", meme.sha256, status=1).stderr
    assert meme.sha256 not in exported()
    send(rig, **rows[meme.sha256])  # a replay
    assert everywhere(rig, meme.image) == {"allow"}
    send(rig, sha256=meme.sha256, decision="block")  # a new decision
    becomes(rig, meme.image, "block")


def history(memetag, image):
    rows = map(json.loads, memetag("bank", "history", image, "--jsonl").stdout.splitlines())
    return [(row["decision"], row["moderator"], row["reason"]) for row in rows]


def test_an_appeal_withdraws_a_block_and_the_history_outlives_compaction(rig, memetag):
    meme = Meme()
    old = Entry(sha256=meme.sha256, decision="allow", decided_at=ago(30), moderator="m-0")
    before = total(rig, "memetag_bank_entries")
    rig.producer.produce(rig.topics["bank"], old.to_bytes(), meme.sha256)  # as 0.2.0 wrote it
    until(lambda: total(rig, "memetag_bank_entries") == before + 2)
    block = {"image": meme.image, "decision": "block", "decided_at": ago(20), "moderator": "m-1"}
    send(rig, **block, reason="a slur")
    becomes(rig, meme.copy, "block")
    send(rig, sha256=meme.sha256, decision="withdraw", moderator="m-2", reason="satire")
    becomes(rig, meme.copy, "allow")
    send(rig, **block, reason="a slur")  # a replay
    assert everywhere(rig, meme.image) == {"allow"}
    memetag("bank", "add", "block", meme.sha256, "--overlay-text=a caption", "--moderator=m-3")
    memetag("bank", "remove", meme.sha256, "--moderator=m-4", "--reason=in\nerror\x1b[2J")

    expected = [
        ("allow", "m-0", None),
        ("block", "m-1", "a slur"),
        ("withdraw", "m-2", "satire"),
        ("block", "m-3", None),
        *[("withdraw", "m-4", "in\nerror\x1b[2J")] * 2,  # the picture, and its caption
    ]
    assert history(memetag, meme.sha256) == expected
    table = memetag("bank", "history", meme.sha256).stdout
    assert len(table.splitlines()) == 7 and "satire" in table and "\x1b" not in table
    with Rig(rig.stack) as later:
        for key, value in compacted(rig).items():
            later.producer.produce(later.topics["bank"], value, key)
        later.flush()
        arguments = ["bank", "history", meme.sha256, *later.flags()]
        assert CliRunner().invoke(application(arguments), arguments).stdout == table


def test_forget_erases_the_history_even_if_it_is_written_late(rig, stack, memetag, tmp_path):
    meme, then = Meme(), ago(5)
    block = {"sha256": meme.sha256, "decision": "block", "decided_at": then, "reason": "private"}
    send(rig, **block)
    memetag("bank", "remove", meme.sha256, "--reason=private")
    assert history(memetag, meme.sha256)[1] == ("withdraw", getpass.getuser(), "private")
    memetag("forget", meme.sha256, f"--redis-url={stack.redis.url}", f"--cache-dir={tmp_path}")
    late = Event(entry=meme.sha256, decision="allow", decided_at=then, reason="private")
    rig.producer.produce(rig.topics["bank"], late.to_bytes(), late.key)
    rig.flush()
    send(rig, **block)
    until(lambda: not any(b"private" in value for value in compacted(rig).values()))
    assert "no decision" in memetag("bank", "history", meme.sha256, status=1).stderr


def test_a_listed_hash_gives_review(rig, memetag, tmp_path):
    meme, file = Meme(), tmp_path / "hashes.txt"
    file.write_text(f"{meme.pdq}\n")
    memetag("bank", "add", "block", "--pdq-list", file)
    becomes(rig, meme.image, "review")
    assert rig.judge(meme.image)["match"]["entry"] == f"pdq:{meme.pdq}"
    memetag("bank", "remove", "--pdq-list", file)
    becomes(rig, meme.image, "allow")


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["block", "1" * 64, "no-such.png"], "neither a file nor a sha256"),
        (["block", "1" * 64, "--label=town"], "TASK=CLASS"),
        (["allow", "--pdq-list", __file__], "only be blocked"),
        (["block"], "no images"),
    ],
)
def test_a_wrong_add_changes_nothing(rig, memetag, arguments, phrase):
    with pytest.raises(SetupError, match=phrase):
        memetag("bank", "add", *arguments)
    assert "1" * 64 not in compacted(rig)


def test_forget(rig, stack, memetag, tmp_path):
    meme, kept = Meme(), Meme()
    for post in (meme.image, json_post(meme.image, overlay_text="laid over"), kept.image):
        rig.judge(post)
    old = {"image": meme.image, "decision": "block", "decided_at": ago(1)}
    rig.feedback(**old)
    becomes(rig, meme.copy, "block")
    FeatureStore(tmp_path).execute("INSERT INTO features VALUES (?, 'ocr', 'value')", meme.sha256)

    flags = [meme.sha256, f"--redis-url={stack.redis.url}", f"--cache-dir={tmp_path}"]
    said = memetag("forget", *flags).stdout.splitlines()
    assert [line.rpartition(": ")[2] for line in said[:3]] == ["1", "4", "1"]
    remains = {line.split()[0]: line for line in said[4:]}
    assert f"until {datetime.now(UTC) + timedelta(days=2):%Y-%m}" in remains[rig.topics["verdicts"]]
    assert "for good" in remains[rig.topics["flagged"]]

    becomes(rig, meme.copy, "allow")
    send(rig, **old)
    assert everywhere(rig, meme.copy) == {"allow"}
    assert WORDS.encode() not in compacted(rig)[meme.sha256]
    with redis.Redis.from_url(stack.redis.url) as cache:
        assert cache.keys(f"*{kept.sha256}*") and not cache.keys(f"*{meme.sha256}*")

    send(rig, sha256=meme.sha256, decision="allow")
    (row,) = (row for row in memetag("bank", "export").stdout.splitlines() if meme.sha256 in row)
    assert "image_base64" not in row


def test_forget_needs_no_bank_topic(rig, stack, tmp_path):
    flags = [*rig.flags(), f"--bank-topic={rig.group}.none", f"--redis-url={stack.redis.url}"]
    arguments = ["forget", "0" * 64, *flags, f"--cache-dir={tmp_path}"]
    result = CliRunner().invoke(application(arguments), arguments, catch_exceptions=False)
    assert "Deleted from the bank: 0" in result.stdout
    assert f"{rig.group}.none" not in rig.admin.list_topics(timeout=30).topics


def test_forget_does_what_it_can_when_redis_fails(rig, stack, memetag, tmp_path):
    meme = Meme()
    FeatureStore(tmp_path).execute("INSERT INTO features VALUES (?, 'ocr', 'value')", meme.sha256)
    with pytest.raises(SetupError, match="still be in Redis:"):
        memetag(
            "forget", meme.sha256, f"--redis-url={stack.redis.url}/99", f"--cache-dir={tmp_path}"
        )
    assert FeatureStore(tmp_path).execute("SELECT value FROM features") is None


def test_a_new_worker_reads_the_whole_bank_before_it_judges(stack, stand_in, run_memetag, tmp_path):
    meme, listed, file = Meme(), Meme(), tmp_path / "hashes.txt"
    others = [hashlib.sha256(str(n).encode()).hexdigest() for n in range(50_000)]
    file.write_text("\n".join([*others, listed.pdq]))
    with Rig(stack, partitions=2, environment=stand_in) as rig:
        first = rig.worker()
        rig.feedback(image=meme.image, decision="block")
        becomes(rig, meme.copy, "block")
        assert first.process.stop() == 0
        assert run_memetag("bank", "add", "block", "--pdq-list", file, *rig.flags()).returncode == 0
        rig.post("copy", meme.copy)
        rig.post("listed", listed.image)

        worker = rig.worker(block_near_matches=True, redis_url=f"{stack.redis.url}/1")  # empty
        assert [v["decision"] for v in rig.wait("copy", "listed")] == ["block", "block"]
        assert worker.metric("memetag_bank_entries") > 50_000
        assert worker.metric("memetag_bank_ready") == 1


def test_records_behind_an_open_transaction_are_lag_and_keep_no_worker_from_starting(
    stack, stand_in
):
    with Rig(stack, environment=stand_in) as rig:
        producer = rig.new_producer(**{"transactional.id": rig.group})
        producer.init_transactions()
        producer.begin_transaction()
        for role in ("feedback", "bank"):
            producer.produce(rig.topics[role], b"open", "open")
        producer.flush()
        rig.feedback(sha256="0" * 64, decision="block")
        worker = rig.worker().ready()

        def lags():
            return worker.metric("memetag_feedback_lag"), worker.metric("memetag_bank_lag")

        until(lambda: lags() == (2, 1), 30)
        producer.abort_transaction()
        until(lambda: worker.metric("memetag_bank_entries") == 1 and lags() == (0, 0), 30)
