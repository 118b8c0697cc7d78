"""The window topic: what was found in each recent post, and how far its revisions have got.

It has three kinds of record. Each has the bank topic's id for a key, so a new bank starts afresh.

    posts       a `Kept` on each line, and their rows for the index in a header
    checkpoint  a `Checkpoint`
    release     the name of an entry whose held revisions are to go out
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from itertools import chain, groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from aiokafka import ConsumerRecord, TopicPartition, errors
from pydantic import BaseModel, TypeAdapter

from memetag.stream.cases.findings import Finding, Kept
from memetag.stream.cases.index import Index, Rows, rows_of
from memetag.stream.cases.remembered import remembered
from memetag.stream.kafka.clients import new_consumer, new_producer
from memetag.stream.kafka.group import topic_ids
from memetag.stream.kafka.hooks import KafkaConsumer
from memetag.stream.kafka.outbox import Outbox
from memetag.stream.kafka.topics import partitions_of
from memetag.stream.settings import KafkaSettings
from memetag.stream.wire.records import Headers

_POSTS, _CHECKPOINT, _RELEASE = "memetag.posts", "memetag.checkpoint", "memetag.release"
_RECORD_BYTES = 2**15  # posts share a record, and reading one of them fetches it all
_READ_THROUGH = 16  # records, which takes less time than a seek
_LOOK_BACK = 1024  # records, in the first search for a checkpoint
_SEEKERS = 4  # so that the way to the broker and back is not all of the time
_KEPT = TypeAdapter(Kept)
_part_json = remembered(TypeAdapter(Finding).dump_json)

log = logging.getLogger(__name__)
Message = tuple[bytes, bytes, Headers]


class Hold(BaseModel, frozen=True):
    posts: int
    since: float


class Checkpoint(BaseModel, frozen=True):
    """The posts before `offset` agree with the bank at `position`, but for the entries `held`."""

    offset: int = 0
    position: int = 0
    held: dict[str, Hold] = {}

    def message(self, bank_id: str) -> Message:
        return bank_id.encode(), self.model_dump_json().encode(), [(_CHECKPOINT, b"")]


class Line(NamedTuple):
    kept: Kept
    position: int  # the bank's, at the latest when the post was matched
    again: bool = False


def messages(lines: Iterable[Line], bank_id: str) -> Iterator[Message]:
    values: list[bytes] = []
    rows, size = b"", 0
    for kept, position, again in lines:
        rest = _KEPT.dump_json(kept, exclude={"parts"}).removeprefix(b"{")
        value = b'{"parts":[%b],%b' % (b",".join(map(_part_json, kept.parts)), rest)
        size += len(value)
        if values and size > _RECORD_BYTES:
            yield bank_id.encode(), b"\n".join(values), [(_POSTS, rows)]
            values, rows, size = [], b"", len(value)
        rows += rows_of(kept, len(values), position, again=again)
        values.append(value)
    if values:
        yield bank_id.encode(), b"\n".join(values), [(_POSTS, rows)]


class Window:
    """The topic, as far as `catch_up` has read it."""

    def __init__(self, settings: KafkaSettings, bank_id: str) -> None:
        self.index = Index()
        self._indexes = True
        self.end = 0
        self.checkpoint = Checkpoint()
        self._releases: dict[str, int] = {}
        self._settings, self._key = settings, bank_id.encode()
        self._partition = TopicPartition(settings.window, 0)
        # It would otherwise wait at the topic's end for half a second before each seek.
        sizes = {"max_partition_fetch_bytes": 2 * _RECORD_BYTES, "fetch_max_wait_ms": 20}
        seeker = partial(new_consumer, settings, auto_offset_reset="none", **sizes)
        self._seekers = [seeker() for _ in range(_SEEKERS)]
        self._reader = new_consumer(settings, auto_offset_reset="earliest")

    @asynccontextmanager
    async def opened(self) -> AsyncIterator["Window"]:
        async with AsyncExitStack() as resources:
            resources.callback(self.index.close)
            for consumer in (self._reader, *self._seekers):
                resources.push_async_callback(consumer.stop)
            for consumer in (self._reader, *self._seekers):
                await consumer.start()
                consumer.assign([self._partition])
                if consumer is not self._reader:
                    consumer.pause(self._partition)
            yield self

    @property
    def start(self) -> float:
        """Posts that were judged before this time are revised no more."""
        return time.time() - self._settings.revision_hours * 3600

    @property
    def held(self) -> dict[str, Hold]:
        return {key: hold for key, hold in self.checkpoint.held.items() if hold.since > self.start}

    @property
    def released(self) -> set[str]:
        return {key for key in self.held if self._releases.get(key, -1) >= self.checkpoint.offset}

    @property
    def position(self) -> int:
        """The furthest in the bank that the checkpoint, or a writer since then, had read."""
        done = self.checkpoint
        new = (rows[rows["offset"] >= done.offset] for rows in self.index.blocks(done.offset))
        return max(int(rows["position"].max(initial=done.position)) for rows in new)

    async def find_checkpoint(self) -> None:
        """In place of `catch_up`: it reads little more than what follows that, and no post."""
        (start,) = (await self._reader.end_offsets([self._partition])).values()
        self._indexes, span = False, _LOOK_BACK
        while self.checkpoint.offset < start:
            start, span = max(0, start - span), 8 * span
            self._reader.seek(self._partition, start)
            await self.catch_up()

    async def catch_up(self) -> None:
        (end,) = (await self._reader.end_offsets([self._partition])).values()
        if end < self.end:
            raise errors.OffsetOutOfRangeError("the topic was deleted and made again")
        while (position := await self._reader.position(self._partition)) < end:
            fetched = await self._reader.getmany(timeout_ms=500, max_records=256)
            for record in fetched.get(self._partition, []):
                if record.key == self._key:
                    self._take(record)
            await asyncio.sleep(0)  # with records in hand, a fetch lets nothing else run
        self.end = position
        self.index.expire(self.start)

    async def load(self, places: Rows) -> dict[int, list[Kept]]:
        """Each post's lines, in the order written. What retention has deleted is left out."""
        shares = np.array_split(np.unique(places), len(self._seekers))
        async with asyncio.TaskGroup() as tasks:
            pairs = zip(self._seekers, shares, strict=True)
            reads = [tasks.create_task(self._read(seeker, share)) for seeker, share in pairs]
        posts: defaultdict[int, list[Kept]] = defaultdict(list)
        for post, kept in chain.from_iterable(read.result() for read in reads):
            posts[post].append(kept)
        return posts

    async def _read(self, seeker: KafkaConsumer, places: Rows) -> list[tuple[int, Kept]]:
        found, last = [], None
        seeker.resume(self._partition)
        for offset, group in groupby(places.tolist(), key=itemgetter(0)):
            if last is None or offset - last > _READ_THROUGH:
                seeker.seek(self._partition, offset)
            try:
                while (record := await seeker.getone()).offset < offset:
                    pass
            except errors.OffsetOutOfRangeError:
                last = None
                continue
            last, values = offset, (record.value or b"").split(b"\n")
            for _, line, post, *_ in group:
                try:
                    found.append((post, _KEPT.validate_json(values[line])))
                except (ValueError, IndexError):
                    self._ignore(record)
        seeker.pause(self._partition)
        return found

    def _take(self, record: ConsumerRecord) -> None:
        headers, value = dict(record.headers), record.value or b""
        try:
            if self._indexes and (rows := headers.get(_POSTS)):
                self.index.add(record.offset, rows)
            elif _CHECKPOINT in headers:
                written = Checkpoint.model_validate_json(value)
                if written.offset > self.checkpoint.offset:
                    self.checkpoint = written
            elif _RELEASE in headers:
                self._releases[value.decode()] = record.offset
        except ValueError:
            self._ignore(record)

    def _ignore(self, record: ConsumerRecord) -> None:
        place = {"topic": record.topic, "offset": record.offset, "seldom": True}
        log.error("Ignoring a record that is damaged or from a later memetag", extra=place)


async def held(settings: KafkaSettings) -> dict[str, Hold]:
    """The entries whose revisions wait for an operator. It needs no worker."""
    await partitions_of(settings, [settings.window])
    async with Window(settings, await bank_id(settings)).opened() as window:
        await window.find_checkpoint()
        return {key: hold for key, hold in window.held.items() if key not in window.released}


async def release(settings: KafkaSettings, entry: str) -> None:
    key = (await bank_id(settings)).encode()
    async with new_producer(settings) as producer:
        await Outbox(producer, settings).window([(key, entry.encode(), [(_RELEASE, b"")])])


async def bank_id(settings: KafkaSettings) -> str:
    name = settings.bank_topic
    async with new_consumer(settings) as consumer:
        while name not in (ids := await topic_ids(consumer, [name]) or {}):
            await partitions_of(settings, [name])  # raises, unless a broker is only slow to hear
            await asyncio.sleep(0.2)
    return ids[name]
