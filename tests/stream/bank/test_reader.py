"""The feedback reader, in the moments that a real broker cannot be made to repeat."""

import asyncio
import base64
import json
from unittest.mock import AsyncMock

import pytest
from aiokafka import AIOKafkaConsumer, TopicPartition

from memetag.stream.bank import feedback
from memetag.stream.kafka.group import GroupConsumer

from ..in_process import running, until

PARTITION = TopicPartition("memetag.feedback", 0)


def block(image):
    return json.dumps({"decision": "block", "image_base64": base64.b64encode(image).decode()})


@pytest.mark.parametrize("rebalancing", [False, True])
def test_records_that_a_rebalance_drops_are_not_committed(monkeypatch, rebalancing):
    monkeypatch.setattr(AIOKafkaConsumer, "commit", commit := AsyncMock())

    async def fetch_five():
        consumer = GroupConsumer(group_id="group")  # never started
        consumer.subscribe([PARTITION.topic])
        consumer._subscription.assign_from_subscribed([PARTITION])
        consumer._subscription.seek(PARTITION, 5)
        consumer._placed = consumer.current_assignment
        if rebalancing:
            consumer._subscription.begin_reassignment()
        await feedback.FeedbackReader(None, None, None)._commit(consumer)
        await consumer.stop()

    asyncio.run(fetch_five())
    committed = [call.args[0][PARTITION][0] for call in commit.await_args_list]
    assert committed == ([] if rebalancing else [5])


@pytest.mark.parametrize(
    ("now_there", "words"),
    [(block(b"ours|town"), "ours"), (block(b"theirs|lunch"), None), ("not JSON", None)],
)
def test_a_block_takes_nothing_from_another_record_at_its_offset(monkeypatch, now_there, words):
    async def look():
        async with running() as worker:
            record_at = AsyncMock(return_value=worker.record(now_there.encode()))
            monkeypatch.setattr(feedback, "record_at", record_at)
            await worker.decide(**json.loads(block(b"ours|town")))
            looking = asyncio.create_task(worker.feedback.look_at_images(None))
            await until(lambda: looking.done() or not worker.feedback._queued[PARTITION])
            assert looking.cancel()
            return json.loads(worker.written("bank")[-1].value)

    assert asyncio.run(look()).get("text") == words
