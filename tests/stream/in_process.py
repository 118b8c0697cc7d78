"""A worker's own logic in this process: Kafka and Redis are dicts, and the models a thread."""

import asyncio
import json
import socket
import sys
import threading
from collections import defaultdict
from contextlib import aclosing, asynccontextmanager, suppress
from datetime import UTC, datetime
from itertools import count
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from aiokafka import errors
from prometheus_client import REGISTRY

from memetag.models.post import Source
from memetag.models.processes import server
from memetag.models.processes.child import Child
from memetag.stream.agents import Posts
from memetag.stream.bank.feedback import FeedbackReader
from memetag.stream.cases.cases import Cases
from memetag.stream.cases.changes import LoggedReplica
from memetag.stream.cases.publisher import Publisher
from memetag.stream.inference.assessor import Assessor
from memetag.stream.inference.cache import Cache
from memetag.stream.inference.inference import Inference
from memetag.stream.inference.shadow import Shadow
from memetag.stream.kafka.ledger import Ledger
from memetag.stream.kafka.outbox import Outbox
from memetag.stream.settings import WorkerSettings
from memetag.stream.wire.links import Links
from memetag.stream.wire.records import Record

from .stand_in import pipeline


class Producer:
    def __init__(self):
        self.topics = defaultdict(list)
        self.limits = {}  # bytes, by topic
        self.held = None  # a list here takes the acknowledgements, for the test to give

    async def send(self, topic, value, key, partition, headers):
        if len(value or b"") > self.limits.get(topic, 2**30):
            raise errors.MessageSizeTooLargeError
        source = Source(topic=topic, partition=0, offset=len(self.topics[topic]))
        record = Record(
            source=source, posted_at=datetime.now(UTC), key=key, value=value, headers=headers
        )
        self.topics[topic].append(record)
        acknowledged = asyncio.get_running_loop().create_future()
        acknowledged.set_result(None) if self.held is None else self.held.append(acknowledged)
        return acknowledged


class Redis(dict):
    async def client(self, node_seconds):
        return self

    async def ping(self):
        return True

    async def mget(self, names):
        return [self.get(name) for name in names]

    def pipeline(self, transaction):
        return SimpleNamespace(
            set=lambda name, value, ex: self.update({name: value}), execute=self.ping
        )


class Worker:
    def __init__(self, settings, tasks, inference, cache, links, redis):
        self.settings, self.inference, self.redis = settings, inference, redis
        self.producer, self.ledger, self._offsets = Producer(), Ledger(), count()
        outbox = Outbox(self.producer, settings)
        replica = LoggedReplica(settings, outbox)
        assessor = Assessor(cache, inference, Shadow(inference, tasks))
        publisher = Publisher(outbox, Cases(cache), replica, keep=True)
        self.posts = Posts(settings, tasks, links, assessor, replica, outbox, publisher)
        self.feedback = FeedbackReader(replica, assessor, outbox)

    def record(self, value, topic="memetag.posts", headers=()):
        source = Source(topic=topic, partition=0, offset=next(self._offsets))
        key, now = str(source.offset).encode(), datetime.now(UTC)
        return Record(source=source, posted_at=now, key=key, value=value, headers=headers)

    async def deliver(self, *records):
        """As one fetch."""
        places = [((r.source.topic, 0), r.source.offset) for r in records]
        tickets = [self.ledger.open(*place) for place in places]
        await self.posts.admit(list(zip(records, tickets, strict=True)))

    async def finish(self, *records):
        await self.deliver(*records)
        await until(lambda: not self.ledger.unfinished())

    async def judge(self, *values):
        records = [self.record(value) for value in values]
        await self.finish(*records)
        verdicts = {verdict["source"]["offset"]: verdict for verdict in self.verdicts()}
        return [verdicts[record.source.offset] for record in records]

    async def decide(self, **fields):
        await self.feedback.apply(self.record(json.dumps(fields).encode(), "memetag.feedback"))

    async def shadow(self, folder):
        loaded = await self.inference.load(self.settings.model_copy(update={"model": folder}))
        self.inference.use(self.inference.current, loaded)

    def written(self, role):
        return self.producer.topics[f"memetag.{role}"]

    def verdicts(self, role="verdicts"):
        return [json.loads(record.value) for record in self.written(role)]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110 (what is awaited has no event)
            await asyncio.sleep(0.001)


def rise(name, **labels):
    """Returns a function: how far the metric has risen since now."""

    def value():
        return REGISTRY.get_sample_value(name, labels) or 0

    before = value()
    return lambda: value() - before


def _models_on_a_thread():
    ours, theirs = socket.socketpair()

    def serve():
        with theirs:
            server.Server(theirs).run()

    threading.Thread(target=serve, daemon=True).start()

    def kill():
        with suppress(OSError):
            ours.shutdown(socket.SHUT_RDWR)

    return Child(Mock(kill=kill), ours)


@asynccontextmanager
async def running(**given):
    settings, cache = WorkerSettings(batch_wait_ms=0, **given), Cache(redis := Redis(), ttl=60)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "memetag.models.pipeline", pipeline)
        patch.setattr(Child, "start", _models_on_a_thread)
        patch.setattr(Child, "prepare", lambda *_: None)  # the log is pytest's
        patch.setattr(server.gc, "collect", lambda: 0)  # slow beside other tests' imports
        async with (
            aclosing(Inference(settings, b"canary")) as inference,
            aclosing(Links(settings)) as links,
            asyncio.TaskGroup() as tasks,
        ):
            await inference.start(settings)
            no_other_bundle = lambda: asyncio.sleep(0, False)  # noqa: E731
            loops = [tasks.create_task(x) for x in (inference.run(no_other_bundle), cache.run())]
            yield Worker(settings, tasks, inference, cache, links, redis)
            for loop in loops:
                loop.cancel()
