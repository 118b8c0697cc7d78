"""Topics that are deleted, or made again, under their clients. This broker would auto-create."""

import asyncio
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from kafka_rig import Rig, until

from memetag.stream.kafka.clients import new_consumer, new_member, new_producer
from memetag.stream.kafka.topics import has_commits
from memetag.stream.settings import KafkaSettings, WorkerSettings
from memetag.stream.tools import dead_letters
from memetag.stream.wire.records import History, moment


def test_topics_that_are_made_again_under_a_paused_worker_are_read_from_their_start(rig):
    def send(name, count):
        for n in range(count):
            rig.post(f"{name}-{n}", b"image", partition=0)
            rig.feedback(sha256=f"{count:032x}{n:032x}", decision="block")
        return [f"{name}-{n}" for n in range(count)]

    worker = rig.worker(session_timeout=60).ready()
    rig.wait(*send("old", 10))
    until(lambda: rig.committed()[0] == worker.metric("memetag_bank_entries") == 10)

    process = worker.family()[0]
    process.suspend()
    for role, partitions in [("posts", rig.partitions), ("feedback", 1)]:
        rig.delete_topic(role)
        rig.create_topic(role, partitions)
    ids = send("new", 30)
    process.resume()

    rig.wait(*ids, seconds=30)
    until(lambda: worker.metric("memetag_bank_entries") == 40, 30)
    assert f"{rig.topics['posts']} was deleted and made again" in worker.log


def test_a_deleted_bank_stays_deleted_and_the_worker_says_so(rig):
    worker = rig.worker().ready()
    rig.feedback(sha256=rig.judge(b"image")["sha256"], decision="block")
    until(lambda: rig.judge(b"image")["decision"] == "block")
    rig.delete_topic("bank")

    until(lambda: rig.topics["bank"] in worker.get("/readyz")[1], 30)
    assert worker.metric("memetag_bank_missing") == 1
    assert rig.judge(b"image")["decision"] == "block"
    assert not rig.exists("bank")

    rig.create_topic("bank")
    until(lambda: worker.process.status is not None, 30)
    assert worker.process.status == 2
    assert f"{rig.topics['bank']} was deleted and made again" in worker.log.splitlines()[-1]


def test_a_deleted_bank_is_made_again_only_on_an_operators_word(rig, run_memetag):
    first = rig.worker().ready()
    settings, feedback = KafkaSettings(**rig.settings), [rig.topics["feedback"]]
    until(lambda: asyncio.run(has_commits(settings, settings.feedback_group, feedback)), 30)
    assert first.process.stop() == 0
    rig.delete_topic("bank")

    second = rig.worker()
    until(lambda: second.process.status is not None)
    assert second.process.status == 2
    assert "--new-bank" in second.log.splitlines()[-1]
    assert "--new-bank" in run_memetag("topics", "create", *rig.flags()).stderr  # as Compose does
    assert not rig.exists("bank")

    assert run_memetag("topics", "create", "--new-bank", *rig.flags()).returncode == 0
    rig.worker().ready()


def test_no_client_creates_a_topic_by_naming_it(stack):
    async def name(settings, topic):
        async with new_producer(settings) as producer, new_consumer(settings) as reader:
            reader.subscribe([topic])
            with suppress(TimeoutError):
                await asyncio.wait_for(producer.send(topic, b"image"), 1)

    script = Path(__file__).parents[3] / "examples" / "produce.py"
    with Rig(stack) as rig:
        typo = f"{rig.group}.typo"
        flags = ["--brokers", stack.kafka.address, "--topic", typo]
        example = subprocess.run([sys.executable, script, *flags, script], capture_output=True)
        asyncio.run(name(KafkaSettings(brokers=stack.kafka.address), typo))
        assert typo not in rig.admin.list_topics(timeout=30).topics
        assert b"Unknown topic" in example.stderr


def test_an_offset_that_was_committed_for_a_deleted_topic_is_not_used_by_the_next_member(stack):
    async def read(member):
        while not (fetched := await member.getmany(timeout_ms=50)):
            pass
        ((partition, records),) = fetched.items()
        return partition, [record.key for record in records]

    def remake_and_post(rig, *keys):
        rig.delete_topic("posts")
        rig.create_topic("posts")
        for key in keys:
            rig.post(key, b"image")
        rig.flush()

    async def run(rig):
        settings = WorkerSettings(**rig.settings)
        rig.post("old", b"image")
        rig.flush()
        async with new_member(settings, rig.group) as sleeper:
            sleeper.subscribe([rig.topics["posts"]])
            partition, _ = await read(sleeper)
            remake_and_post(rig, "first", "second")  # which blocks the loop, as a pause would
            await sleeper.commit({partition: 1})
        assert rig.committed() == {0: 1}
        async with new_member(settings, rig.group) as successor:
            successor.subscribe([rig.topics["posts"]])
            assert (await read(successor))[1] == [b"first", b"second"]

    with Rig(stack, partitions=1) as rig:
        asyncio.run(asyncio.wait_for(run(rig), 60))


def test_a_replay_does_not_take_another_post_for_one_in_a_deleted_topic(stack):
    with Rig(stack, partitions=1) as rig:
        rig.post("another", b"image")
        source = {"topic": rig.topics["posts"], "partition": 0, "offset": 0}
        pointer = History(**source, posted_at=moment(1_700_000_000_000), pointer=True)
        rig.producer.produce(rig.topics["dead_letters"], b"", headers=pointer.headers())
        rig.flush()
        problems = []
        replay = dead_letters.replay(
            KafkaSettings(**rig.settings),
            dead_letters.Selection(),
            lambda _, problem: problems.append(problem),
        )
        asyncio.run(replay)
        assert problems == [f"the original is no longer at {pointer.source}."]
