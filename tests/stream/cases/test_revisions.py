"""Decisions reach back: from feedback and the commands to what a consumer ends up holding."""

import hashlib
import json
import random
import tempfile
import uuid
from pathlib import Path

import psutil
import pytest
import redis
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource
from kafka_rig import Request, Rig, WebServer, json_post, plain_picture, until
from opinion_rig import Endpoint, by_words
from typer.testing import CliRunner

from memetag.cli.main import application
from memetag.stream.cases import index, window
from memetag.stream.kafka.clients import run
from memetag.stream.settings import KafkaSettings

WORDS = (
    "river window garden yellow pencil monday butter silver basket doctor forest candle "
    "market rabbit summer ladder pocket bridge coffee island mirror number orange planet"
)
TRACE = "00-" + "ab" * 16 + "-" + "cd" * 8 + "-01"
captions = random.Random(0)


class Meme:
    def __init__(self, first_word=None):
        words = captions.sample(WORDS.split(), 5)
        self.words, self.picture = " ".join([first_word or words[0], *words[1:]]), uuid.uuid4().hex
        self.image = f"{self.words}|{self.picture}".encode()
        self.sha256 = hashlib.sha256(self.image).hexdigest()
        self.recaptioned = f"lunch is at noon today|{self.picture}".encode()

    def copy(self, n=0):
        return self.image + b"|%d" % n


@pytest.fixture(scope="module")
def web():
    answers = {}

    def answer(request: Request):
        request.reply(*answers.get(request.path, (503,)))

    with WebServer(answer) as server:
        server.answers = answers
        yield server


@pytest.fixture(scope="module")
def shared(stack, stand_in, web):
    with Rig(stack, partitions=2, environment=stand_in) as rig:
        for _ in range(2):
            rig.worker(url_hosts=web.host, max_revisions=100)
        until(lambda: all(w.ready().metric("memetag_consumer_lag") == 0 for w in rig.workers))
        yield rig


def memetag(rig, *arguments, status=0):
    arguments = [*map(str, arguments), *rig.flags()]
    result = CliRunner().invoke(application(arguments), arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def held_by_a_consumer(verdicts):
    """The docs' rule: drop an id that was seen before, and keep the later `judged_at`."""
    first_of_each = {verdict["verdict_id"]: verdict for verdict in reversed(verdicts)}
    return max(first_of_each.values(), key=lambda verdict: verdict["judged_at"])


def becomes(rig, first, decision):
    until(lambda: held_by_a_consumer(rig.verdicts()[first["id"]])["decision"] == decision, 60)
    return held_by_a_consumer(rig.verdicts()[first["id"]])


def settle(rig):
    """Returns once all earlier decisions have reached back, which a later one shows."""
    for _ in range(2):  # the first may share its round with them
        meme = Meme()
        first = rig.judge(meme.image)
        rig.feedback(sha256=meme.sha256, decision="block")
        becomes(rig, first, "block")


def flagged(rig, first):
    records = rig.all_records("flagged")
    return [json.loads(r.value()) for r in records if r.key().decode() == first["id"]]


def total(rig, name, **labels):
    alive = [worker for worker in rig.workers if worker.process.status is None]
    return sum(worker.metric(name, **labels) for worker in alive)


def leader_of(rig):
    (leader,) = until(lambda: [w for w in rig.workers if w.metric("memetag_window_images")])
    return leader


def write_to_window(rig, value, header):
    settings = KafkaSettings(**rig.settings)
    key = run(settings, window.bank_id(settings))
    rig.producer.produce(rig.topics["window"], value, key, headers=[header])
    rig.flush()


def limit_verdicts(rig, size):
    name, to = "max.message.bytes", {"incremental_operation": AlterConfigOpType.SET}
    limit = [ConfigEntry(name, str(size), **to)]
    topic = ConfigResource("topic", rig.topics["verdicts"], incremental_configs=limit)
    rig.admin.incremental_alter_configs([topic])[topic].result()
    until(lambda: rig.admin.describe_configs([topic])[topic].result()[name].value == str(size))


def test_a_block_revises_its_copies_and_a_removal_brings_back_the_models_decision(shared, web):
    meme, before = Meme(), total(shared, "memetag_revisions_total")
    web.answers["/once"] = 200, meme.copy(1)
    link = json_post(image_url=f"http://{web.host}/once", post_id="p-1", metadata={"user": [9]})
    firsts = [
        shared.judge(meme.image, partition=0, headers={"traceparent": TRACE}),
        shared.judge(meme.copy(), partition=1),
        shared.judge(link),
    ]
    other = shared.judge(meme.recaptioned)

    shared.feedback(sha256=meme.sha256, decision="block", moderator="m-1")
    blocks = [becomes(shared, first, "block") for first in firsts]
    assert [block["match"]["kind"] for block in blocks] == ["exact", "copy", "copy"]
    assert len({block["case_id"] for block in blocks} - {None}) == 1
    today = shared.judge(meme.copy(1))
    own = ("id", "post_id", "metadata", "source", "posted_at")
    others = {*own, "verdict_id", "revises", "judged_at"}
    assert {name for name in today if blocks[2][name] != today[name]} <= others
    assert [blocks[2][name] for name in own] == [firsts[2][name] for name in own]
    (record,) = [r for r in shared.all_records("flagged") if r.key().decode() == firsts[0]["id"]]
    assert dict(record.headers()) == {"traceparent": TRACE.encode()}

    shared.feedback(sha256=meme.sha256, decision="withdraw", moderator="m-2")
    for first, block in zip(firsts, blocks, strict=True):
        again = becomes(shared, first, "allow")
        assert (block["revises"], again["revises"]) == (first["verdict_id"], block["verdict_id"])
        assert (again["match"], again["case_id"], again["risk"]) == (None, None, first["risk"])
        assert flagged(shared, first) == [block, again]
    becomes(shared, today, "allow")
    settle(shared)
    assert shared.verdicts()[other["id"]] == [other]
    assert web.paths.count("/once") == 1
    until(lambda: total(shared, "memetag_revisions_total") == before + 3 + 4 + 2)


def test_an_allow_clears_the_same_bytes_unless_the_rest_of_the_post_flags(shared):
    meme, second = Meme("harm"), Meme("harm")
    part = json.loads(json_post(meme.image))
    alone, copy = shared.judge(meme.image), shared.judge(meme.copy())
    captioned = shared.judge(json_post(meme.image, caption="This does harm."))
    album = shared.judge(json_post(images=[part, json.loads(json_post(second.image))]))

    shared.feedback(sha256=meme.sha256, decision="allow")
    assert becomes(shared, alone, "allow")["reasons"] == ["bank_allow"]
    settle(shared)
    assert shared.verdicts()[copy["id"]] == [copy]
    for first, deciding in ((captioned, None), (album, 1)):
        now = becomes(shared, first, "review")
        assert (now["parts"][0]["decision"], now["part"]) == ("allow", deciding)
    assert becomes(shared, album, "review")["case_id"] == shared.judge(second.image)["case_id"]

    shared.feedback(sha256=captioned["caption"]["sha256"], decision="allow")
    becomes(shared, captioned, "allow")


def test_a_post_that_was_matched_before_a_block_and_published_after_it_is_revised(shared):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        # The stand-in waits in the sentence that spans the two, after the picture was matched.
        image = f"{folder}/go|{uuid.uuid4().hex}".encode()
        shared.judge(image)
        misses = total(shared, "memetag_cache_lookups_total", result="miss")
        shared.post("late", json_post(image, caption="await"))
        shared.flush()
        until(lambda: total(shared, "memetag_cache_lookups_total", result="miss") >= misses + 2)
        shared.feedback(sha256=hashlib.sha256(image).hexdigest(), decision="block")
        settle(shared)
        Path(folder, "go").touch()
        shared.wait("late")
    first = shared.verdicts()["late"][0]
    assert first["decision"] == "allow"
    assert becomes(shared, first, "block")["revises"] == first["verdict_id"]


@pytest.mark.parametrize(("last", "decision"), [("block", "block"), ("withdraw", "allow")])
def test_posts_end_right_while_a_moderator_changes_their_mind(shared, last, decision):
    meme, ids = Meme(), [uuid.uuid4().hex for _ in range(60)]
    shared.judge(meme.image)
    for n, id in enumerate(ids):
        shared.post(id, meme.copy(n % 7))
        if n % 10 == 5:
            shared.feedback(sha256=meme.sha256, decision="withdraw" if n % 20 > 10 else "block")
            shared.wait(id)
    shared.feedback(sha256=meme.sha256, decision=last)
    shared.wait(*ids)
    settle(shared)
    assert {held_by_a_consumer(shared.verdicts()[id])["decision"] for id in ids} == {decision}


@pytest.mark.parametrize("seen", [True, False], ids=["in the window", "unknown to the reviser"])
def test_a_revision_of_an_earlier_post_does_not_outrank_an_edit_with_the_same_id(shared, seen):
    """A post that is refused leaves nothing in the window, like one that is being judged."""
    meme, id = Meme("harm"), uuid.uuid4().hex
    for partition, value in enumerate((meme.image, Meme("harm").image if seen else b"{}")):
        shared.post(id, value, partition=partition)
        shared.flush()
        until(lambda n=partition: len(shared.verdicts().get(id, ())) > n)
    shared.feedback(sha256=meme.sha256, decision="allow")
    until(lambda: len(shared.verdicts()[id]) == 3)
    first, edit, revised = shared.verdicts()[id]
    assert held_by_a_consumer([first, revised])["decision"] == "allow"
    assert held_by_a_consumer([first, edit, revised]) == edit


def test_a_revision_has_the_link_that_came_after_the_first_verdict(shared, web):
    meme, late = Meme("harm"), Meme()
    images = [json.loads(json_post(meme.image)), {"image_url": f"http://{web.host}/late"}]
    first = shared.judge(json_post(images=images))
    shared.feedback(sha256=meme.sha256, decision="block")
    assert becomes(shared, first, "block")["parts"][1]["decision"] == "error"
    web.answers["/late"] = 200, late.image
    until(lambda: shared.verdicts()[first["id"]][-1]["parts"][1]["sha256"])
    shared.feedback(sha256=meme.sha256, decision="allow")
    assert becomes(shared, first, "allow")["parts"][1]["sha256"] == late.sha256


def test_revisions_go_on_after_kafka_has_lost_the_end_of_the_bank(shared):
    meme = Meme()
    first, leader = shared.judge(meme.image), leader_of(shared)
    producer = shared.new_producer(**{"transactional.id": shared.group})
    producer.init_transactions()
    producer.begin_transaction()
    producer.produce(shared.topics["bank"], None, "unused")
    producer.commit_transaction()  # so the topic ends with an offset that has no record
    end = shared._reader.get_watermark_offsets(TopicPartition(shared.topics["window"], 0))[1]
    _, value, (header,) = window.Checkpoint(offset=end + 1, position=10**9).message("")
    write_to_window(shared, value, header)
    until(lambda: "Kafka has lost decisions" in leader.log, 60)
    shared.feedback(sha256=meme.sha256, decision="block")
    becomes(shared, first, "block")


def test_with_a_full_disk_posts_flow_and_revisions_wait_loudly(shared):
    meme = Meme()
    first, leader = shared.judge(meme.image), leader_of(shared)
    process = psutil.Process(leader.process.pid)
    usual = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (2**20, usual[1]))
    try:
        write_to_window(shared, b"", ("memetag.posts", bytes(40_000 * index.ROW.itemsize)))
        until(lambda: leader.metric("memetag_window_disk_failed"), 60)
        shared.feedback(sha256=meme.sha256, decision="block")
        for partition in (0, 1):
            until(lambda p=partition: shared.judge(meme.image, partition=p)["decision"] == "block")
        until(lambda: total(shared, "memetag_revisions_delay_seconds") > 2)
        assert shared.verdicts()[first["id"]] == [first]
    finally:
        process.rlimit(psutil.RLIMIT_FSIZE, usual)
    becomes(shared, first, "block")
    until(lambda: not leader.metric("memetag_window_disk_failed"))
    until(lambda: total(shared, "memetag_revisions_delay_seconds") < 2)


@pytest.mark.parametrize("more", [0, 10_001], ids=["alone", "among more than are remembered"])
def test_a_listed_hash_sends_earlier_posts_to_review(shared, tmp_path, more):
    first = shared.judge(Meme().image)
    hashes = [f"{int(first['pdq'], 16) ^ (2**31 - 1):064x}"]
    hashes += [captions.randbytes(32).hex() for _ in range(more)]
    (tmp_path / "list").write_text("\n".join(hashes))
    memetag(shared, "bank", "add", "block", "--pdq-list", tmp_path / "list")
    assert becomes(shared, first, "review")["match"]["distance"] == 31


def test_forget_revises_nothing_and_no_revision_repeats_the_words(shared, stack, tmp_path):
    meme, second = Meme("harm"), Meme()
    alone, copy = shared.judge(meme.image), shared.judge(meme.copy())
    album = shared.judge(json_post(images=[json.loads(json_post(m.image)) for m in (meme, second)]))
    shared.feedback(sha256=meme.sha256, decision="block")
    blocks = [becomes(shared, first, "block") for first in (alone, copy, album)]

    places = [f"--redis-url={stack.redis.url}", f"--cache-dir={tmp_path}"]
    assert shared.topics["window"] in memetag(shared, "forget", meme.sha256, *places)
    with redis.from_url(stack.redis.url) as client:
        names = client.keys("memetag:case*")
        assert names and meme.sha256.encode() not in b"".join(names + client.mget(names))
    shared.feedback(sha256=second.sha256, decision="block")
    settle(shared)
    *unchanged, revised = (shared.verdicts()[block["id"]][-1] for block in blocks)
    assert unchanged == blocks[:2]
    assert [part["decision"] for part in revised["parts"]] == ["block", "block"]
    assert meme.words not in json.dumps(revised) and alone["pdq"] not in json.dumps(revised)


def test_a_block_after_forget_reaches_the_same_bytes(shared, stack, tmp_path):
    meme = Meme()
    first = shared.judge(meme.image)
    places = [f"--redis-url={stack.redis.url}", f"--cache-dir={tmp_path}"]
    memetag(shared, "forget", meme.sha256, *places)
    for decision, outcome in (("block", "block"), ("withdraw", "allow")):
        shared.feedback(sha256=meme.sha256, decision=decision)
        assert meme.words not in json.dumps(becomes(shared, first, outcome))


def test_the_state_is_rebuilt_from_kafka_alone_and_a_hold_lasts_until_its_release(
    rig, stack, monkeypatch
):
    monkeypatch.setattr(window, "_LOOK_BACK", 1)
    settings = {"max_revisions": 3, "verdict_text": False}
    worker, small, large, mistaken = rig.worker(**settings), Meme(), Meme(), Meme()
    few = [rig.judge(small.copy(n)) for n in range(3)]
    many, spared = ([rig.judge(meme.copy(n)) for n in range(4)] for meme in (large, mistaken))
    for meme in (large, mistaken):
        rig.feedback(
            image_base64=json.loads(json_post(meme.image))["image_base64"], decision="block"
        )
    until(lambda: worker.metric("memetag_revisions_held") == 8)
    assert f"memetag revisions release {large.sha256}" in worker.log
    assert rig.judge(large.copy(9))["decision"] == "block"

    # The worker ends halfway through a revision, and the decision is undone while there is none.
    undone = Meme()
    halfway = rig.judge(undone.image)
    limit_verdicts(rig, 100)
    rig.feedback(sha256=undone.sha256, decision="block")
    until(lambda: worker.process.status)
    assert [verdict["decision"] for verdict in flagged(rig, halfway)] == ["block"]
    limit_verdicts(rig, 2**20)
    memetag(rig, "bank", "remove", undone.sha256)
    with redis.from_url(stack.redis.url) as client:
        client.delete(*client.keys(f"memetag:*:{rig.group}*"))
    rig.feedback(image_base64=json.loads(json_post(small.image))["image_base64"], decision="block")
    worker = rig.worker(**settings)
    assert {becomes(rig, first, "block")["match"]["kind"] for first in few} == {"copy"}
    until(lambda: worker.metric("memetag_revisions_held") == 8)
    assert held_by_a_consumer(flagged(rig, halfway))["decision"] == "allow"
    assert memetag(rig, "revisions", "held").count(" 4  ") == 2

    memetag(rig, "bank", "remove", mistaken.sha256)
    memetag(rig, "revisions", "release", small.sha256, status=1)
    assert all(len(rig.verdicts()[first["id"]]) == 1 for first in many)
    memetag(rig, "revisions", "release", large.sha256)
    for first in many:
        becomes(rig, first, "block")
    until(lambda: worker.metric("memetag_revisions_held") == 0)
    assert [len(rig.verdicts()[first["id"]]) for first in few + spared] == [2] * 3 + [1] * 4
    published = b"".join(r.value() for t in ("verdicts", "flagged") for r in rig.all_records(t))
    assert not any(word.encode() in published for word in WORDS.split()[2:])


def test_another_worker_takes_over_and_a_post_outside_the_window_is_left(rig):
    first, meme = rig.worker(), Meme()
    posted = rig.judge(meme.image)
    until(lambda: first.metric("memetag_window_images") == 1)
    second = rig.worker().ready()
    leader = leader_of(rig)
    leader.process.stop(grace=0)
    rig.feedback(sha256=meme.sha256, decision="block")
    becomes(rig, posted, "block")

    (second if leader is first else first).process.stop()
    rig.worker(revision_hours=4 / 3600).ready()  # less than the takeover has taken
    rig.feedback(sha256=meme.sha256, decision="withdraw")
    settle(rig)
    assert len(rig.verdicts()[posted["id"]]) == 2


def test_a_part_keeps_its_second_opinion_while_another_is_revised(rig):
    def part(words):
        return json.loads(json_post(plain_picture(len(words)), overlay_text=words))

    with Endpoint(by_words) as endpoint:
        rig.worker(**endpoint.settings, second_opinion_share=1)
        first = rig.judge(json_post(images=[part("coded"), part("kind")]))
        assert first["reasons"] == ["second_opinion"]
        for decision, outcome in (("block", "block"), ("withdraw", "review")):
            rig.feedback(sha256=first["parts"][1]["sha256"], decision=decision)
            last = becomes(rig, first, outcome)
        assert (last["parts"], last["explanation"]) == (first["parts"], first["explanation"])
        assert len(endpoint.asked) == 2


def test_with_no_window_a_worker_needs_no_topic_for_it(rig):
    name = f"{rig.group}.unused"
    rig.worker(revision_hours=0, window_topic=name)
    assert rig.judge(b"harm")["case_id"]
    assert name not in rig.admin.list_topics(timeout=30).topics
