"""No post is lost: commits, kills, drains, rebalances and retention, on the real broker."""

import asyncio
import signal
import time
from contextlib import AsyncExitStack

import pytest
from aiokafka import ConsumerRebalanceListener
from confluent_kafka.admin import NewPartitions
from kafka_rig import Rig, ended, json_post, until

from memetag.models.errors import SetupError
from memetag.stream.kafka import clients
from memetag.stream.kafka.clients import new_member
from memetag.stream.settings import WorkerSettings


def feed_until(rig, ids, condition):
    """Keep a backlog of slow posts, however long the condition takes. Their ids go into `ids`."""

    def step():
        for _ in range(200 - len(ids) + len(rig.verdicts())):
            ids.append(f"post-{len(ids)}")
            rig.post(ids[-1], f"sleep 0.02 {ids[-1]}".encode())
        rig.flush()
        return condition()

    until(step)


def test_an_offset_is_not_committed_past_an_unfinished_post(rig, tmp_path):
    worker = rig.worker().ready()
    rig.post("before", b"before", partition=0)
    rig.wait("before")
    rig.post("slow", json_post(b"x", overlay_text=f"await {tmp_path}/go"), partition=0)
    rig.flush()
    until(lambda: worker.metric("memetag_batch_size_sum") == 2)
    rig.post("after", b"after", partition=0)
    rig.wait("after")
    rig.post("elsewhere", b"elsewhere", partition=1)
    until(lambda: rig.committed()[1] == 1)

    assert rig.committed()[0] == 1
    until(lambda: worker.metric("memetag_consumer_lag", partition="0") == 1)
    until(lambda: worker.metric("memetag_oldest_unjudged_seconds", topic=rig.topics["posts"]) > 0)
    (tmp_path / "go").touch()
    until(lambda: rig.committed()[0] == 3)


def test_an_offset_is_not_committed_when_the_broker_refuses_the_verdict(stack, stand_in):
    with Rig(
        stack, environment=stand_in, configs={"verdicts": {"max.message.bytes": "200"}}
    ) as rig:
        worker = rig.worker()
        rig.post("refused", b"image")
        until(lambda: worker.process.status is not None)
        assert worker.process.status == 2
        assert "max.message.bytes" in worker.log.splitlines()[-1]
        assert sum(rig.committed().values()) == 0


def test_sigkill_loses_no_post_and_leaves_no_process(rig):
    ids, first = [], rig.worker().ready()
    family = first.family()
    feed_until(rig, ids, lambda: sum(rig.committed().values()) > 0)
    family[0].kill()
    assert len(rig.verdicts()) < len(ids)
    until(lambda: ended(family))

    rig.worker()
    rig.wait(*ids)
    assert all(len({v["verdict_id"] for v in rig.verdicts()[id]}) == 1 for id in ids)


def test_sigterm_and_rebalances_repeat_no_verdict(rig):
    ids, first = [], rig.worker()
    feed_until(rig, ids, rig.verdicts)
    second = rig.worker()
    feed_until(rig, ids, lambda: second.metric("memetag_verdicts_total") > 0)
    for process in first.family():  # as systemd does
        process.send_signal(signal.SIGTERM)
    feed_until(rig, ids, lambda: first.process.status is not None)
    assert first.process.status == 0

    rig.wait(*ids)
    assert second.process.stop() == 0
    assert len(rig.all_records("verdicts")) == len(ids) == sum(rig.committed().values())
    assert "Traceback" not in first.log + second.log


def test_a_request_to_join_outlasts_the_slowest_members_drain(rig, monkeypatch, caplog):
    class Slow(ConsumerRebalanceListener):
        async def on_partitions_revoked(self, revoked):
            await asyncio.sleep(2 if revoked else 0)

        def on_partitions_assigned(self, assigned):
            pass

    async def join(members):
        member = new_member(WorkerSettings(**rig.settings), rig.group, rebalance_seconds=20)
        member.subscribe([rig.topics["posts"]], listener=Slow())
        return await members.enter_async_context(member)

    async def run():
        async with AsyncExitStack() as members:
            await join(members)
            caplog.clear()
            assert (await join(members)).assignment()
            assert "RequestTimedOut" not in caplog.text

    monkeypatch.setattr(clients, "REQUEST_SECONDS", 1)
    asyncio.run(run())


def test_the_drain_has_a_deadline(rig):
    worker = rig.worker(drain_timeout=1, batch_timeout=3000).ready()
    rig.post("stuck", b"sleep 3000")
    until(lambda: worker.metric("memetag_batch_size_sum") == 1)
    assert worker.process.stop() == 0
    assert "Some posts were not finished in time" in worker.log
    with pytest.raises(SetupError):
        worker.metric("memetag_verdicts_total")
    assert sum(rig.committed().values()) == 0


def test_latest_applies_only_to_a_new_group(rig):
    rig.post("old", b"old")
    rig.flush()
    assert rig.worker(start="latest").ready().process.stop() == 0
    posts = rig.topics["posts"]
    rig.admin.create_partitions([NewPartitions(posts, 4)])[posts].result()
    until(lambda: len(rig.admin.list_topics(timeout=30).topics[posts].partitions) == 4)
    rig.producer = rig.new_producer()
    rig.post("while-down", b"new", partition=0)
    rig.post("in-a-new-partition", b"new", partition=3)
    rig.flush()
    rig.worker(start="latest").ready()
    rig.wait("while-down", "in-a-new-partition", seconds=30)
    assert len(rig.all_records("verdicts")) == 2


def test_what_retention_deletes_unjudged_is_logged_and_counted(rig):
    # With `latest`, the usual reset would also skip what is left.
    assert rig.worker(start="latest").ready().process.stop() == 0
    for n in range(10):
        rig.post(f"post-{n}", b"image", partition=1)
    rig.flush()
    rig.delete_before(1, 7)

    worker = rig.worker(start="latest")
    rig.wait("post-7", "post-8", "post-9")
    assert worker.metric("memetag_lost_records_total") == 7
    assert f"Offsets 0 to 6 of {rig.topics['posts']}:1 were deleted" in worker.log


def test_aborted_posts_are_not_judged_and_markers_are_no_backlog(rig):
    worker = rig.worker().ready()
    producer = rig.new_producer(**{"transactional.id": rig.group})
    producer.init_transactions()
    for id, end in [("aborted", producer.abort_transaction), ("kept", producer.commit_transaction)]:
        producer.begin_transaction()
        producer.produce(rig.topics["posts"], b"image", id, partition=0)
        producer.flush()
        end()
    rig.wait("kept")
    assert list(rig.verdicts()) == ["kept"]

    until(lambda: rig.committed()[0] == 4, 30)  # past the marker, which is then never "lost"
    until(lambda: worker.metric("memetag_consumer_lag") == 0)

    # Posts behind an open transaction are lag, but no sign that the worker is stuck.
    producer.begin_transaction()
    producer.produce(rig.topics["posts"], b"image", "open", partition=0)
    producer.flush()
    rig.post("behind", b"image", partition=0)
    rig.flush()
    until(lambda: worker.metric("memetag_consumer_lag") == 2, 30)
    seen_at = time.monotonic()
    until(lambda: worker.metric("memetag_stalled_seconds") < time.monotonic() - seen_at - 0.5)
    producer.abort_transaction()
    rig.wait("behind")


def test_a_backlog_that_does_not_move_fails_healthz_until_it_does(rig, tmp_path):
    worker = rig.worker(stall_timeout=4, batch_timeout=3000).ready()
    until(lambda: worker.get("/healthz")[0] == 200)
    rig.post("stuck", json_post(b"x", overlay_text=f"await {tmp_path}/go"))
    until(lambda: worker.get("/healthz")[0] == 503)
    assert "nothing is being committed" in worker.get("/healthz")[1]
    (tmp_path / "go").touch()
    until(lambda: worker.get("/healthz")[0] == 200)


def test_a_post_on_an_idle_partition_passes_anothers_backlog(rig):
    for n in range(5000):
        rig.post(f"backlog-{n}", f"sleep 0.1 {n}".encode(), partition=0)
    rig.flush()
    rig.worker()
    rig.wait("backlog-0")
    rig.post("idle", b"idle", partition=1)
    rig.flush()
    until(lambda: "idle" in rig.verdicts() or len(rig.verdicts()) > 300)
    assert "idle" in rig.verdicts()
