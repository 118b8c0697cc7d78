"""Faust's Kafka consumer, made unable to lose a post.

Stock Faust commits past unfinished records, drops fetched ones in a rebalance, buffers by count
whatever the size, and never sees the coordinator's errors. Here it keeps the consumer's thread and
routes records to the agent, while fetching, rebalancing and committing follow a `Ledger`:

    fetch → open a ticket → agent → output acknowledged → finish the ticket → commit the prefix
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from aiokafka import TopicPartition, errors
from faust.types import TP, Message

from memetag.stream import metrics
from memetag.stream.kafka.clients import new_consumer, new_member, to_record
from memetag.stream.kafka.faust_hooks import FaustApp, FaustConsumer
from memetag.stream.kafka.group import Fetched, GroupConsumer
from memetag.stream.kafka.ledger import PATIENCE_SECONDS, FetchPlan, Ledger, Shares, Ticket
from memetag.stream.kafka.topics import has_commits, partitions_of
from memetag.stream.settings import WorkerSettings
from memetag.stream.wire.records import Record

_POLL_MS = 200
_QUICK_POLL_MS = 10  # while a partition waits for room, which may come at any moment
_COMMIT_SECONDS = 5

log = logging.getLogger(__name__)
Drain = Callable[[], Awaitable[None]]  # finishes the posts in hand


class Delivery(Message):
    """One fetch from one partition.

    Faust hands over one event for each turn of the event loop. With an event for each record,
    posts would reach Redis and the producer a few at a time, and reposts would cost twice as much.
    """

    __slots__ = ("records",)
    records: list[tuple[Record, Ticket]]

    def take(self) -> list[tuple[Record, Ticket]]:
        records, self.records = self.records, []
        return records


class App(FaustApp):
    def __init__(self, settings: WorkerSettings, shares: Shares, drain: Drain) -> None:
        super().__init__(
            settings.group,
            broker="kafka://unused",  # `Consumer` connects
            env_prefix="MEMETAG_FAUST_",  # or it would take another program's BROKER_URL
            loop=asyncio.get_running_loop(),
            key_serializer="raw",
            value_serializer="raw",
            broker_commit_interval=1.0,
            stream_buffer_maxsize=4 * shares.records,  # never reached, so Faust never pauses
            topic_allow_declare=False,
            topic_disable_leader=True,
            web_enabled=False,
        )
        self.reader = Consumer(self, settings, shares, drain)

    async def run(self) -> None:
        """Raises if any of Faust's services crashes."""
        await self.start()
        self.flow_control.resume()
        await self.wait_until_stopped()
        if self.crashed:
            raise RuntimeError("Faust crashed") from self.crash_reason

    async def close(self) -> None:
        """Leave the group. Failing that, the other workers wait for our session to run out."""
        self.reader.ledger.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(_COMMIT_SECONDS):
                await self.stop()


class Consumer(FaustConsumer):
    member: GroupConsumer

    def __init__(self, app: App, settings: WorkerSettings, shares: Shares, drain: Drain) -> None:
        # By then a response has been read or dropped (see `FetchPlan`), so memory does not grow
        # with the number of partitions.
        super().__init__(app, self._new_member, unread_seconds=PATIENCE_SECONDS)
        self.ledger = Ledger()
        self.on_commit: Callable[[], None] = lambda: None
        self._settings, self._shares, self._drain = settings, shares, drain
        self._committing = asyncio.Lock()
        self._subscribed = asyncio.Event()
        self._leaving = False

    def _new_member(self) -> GroupConsumer:
        return new_member(
            self._settings,
            self._settings.group,
            rebalance_seconds=self._settings.drain_timeout + 2 * _COMMIT_SECONDS,
            auto_offset_reset="none",  # a reset may mean lost posts: see `_recover`
            max_poll_interval_ms=3600 * 1000,  # slow is not stuck: the monitor tells them apart
            fetch_max_wait_ms=_POLL_MS,  # a partition that is resumed waits for the fetch in flight
        )

    # Fetching

    async def subscribe(self, topics: Iterable[str]) -> None:
        await super().subscribe(topics)
        self._subscribed.set()

    async def deliver(self) -> None:
        """Feed the agent from each partition that has room, until `leave`."""
        await self._subscribed.wait()
        while not self._leaving:
            ledger = self.ledger
            if ledger.closed:
                await asyncio.sleep(0.05)
                continue
            plan = self._shares.plan(ledger, self.member.assignment(), time.monotonic())
            fetched, positions = await self.on_thread(self._fetch(plan))
            if (fetched or positions) and not ledger.closed:
                await ledger.assigned.wait()
            await self._route(ledger, fetched)
            # A rebalance closes the ledger first, so an open one belongs with these positions.
            if ledger.active and not self._leaving:
                for partition, position in positions.items():
                    ledger.reach(partition, position)

    async def _fetch(self, plan: FetchPlan) -> tuple[Fetched, dict[TopicPartition, int]]:
        """On the consumer's thread. Some of each partition's records, and the next positions."""
        member = self.member
        assigned = member.assignment()
        member.pause(*(assigned & plan.paused))
        member.resume(*(assigned - plan.paused))
        wait_ms = _QUICK_POLL_MS if plan.waiting else _POLL_MS
        asked = set(assigned - plan.waiting)  # asking for a paused one drops what it had fetched
        if assigned and not asked:
            await asyncio.sleep(wait_ms / 1000)
            return {}, {}
        fetched: Fetched = {}
        try:
            while more := await member.getmany(
                *asked, timeout_ms=0 if fetched else wait_ms, max_records=plan.records
            ):
                fetched |= more
                if not (asked := asked - more.keys()):
                    break
        except errors.OffsetOutOfRangeError as error:
            await self._recover(*error.args[0].popitem())
        return fetched, member.consumed()

    async def _route(self, ledger: Ledger, fetched: Fetched) -> None:
        for (topic, number), items in fetched.items():
            if ledger.closed or self._leaving:
                return
            partition, first = TP(topic, number), items[0]
            message = Delivery(
                *partition,
                first.offset,
                first.timestamp / 1000,
                first.timestamp_type,
                headers=None,
                key=None,
                value=None,
                checksum=None,
                tp=partition,
                generation_id=self.app.consumer_generation_id,
            )
            message.records = [
                (r, ledger.open(partition, r.source.offset, r.size, r.posted_at))
                for r in map(to_record, items)
            ]
            ledger.admitting[partition] += 1
            await self.callback(message)

    async def _recover(self, partition: TopicPartition, wanted: int) -> None:
        """On the consumer's thread. Go on from the oldest record that is left, and say so."""
        where = f"{partition.topic}:{partition.partition}"
        try:
            await self.member.seek_to_beginning(partition)
            first = await self.member.position(partition)
        except errors.IllegalStateError:
            return  # it has moved to another worker, which will find the same
        at = {"topic": partition.topic, "partition": partition.partition, "offset": wanted}
        if first > wanted:
            metrics.LOST.labels(partition.topic).inc(first - wanted)
            log.error(
                "Offsets %d to %d of %s were deleted before they were judged: add workers, or "
                "raise the topic's retention",
                *(wanted, first - 1, where),
                extra=at,
            )
        else:
            log.error(
                "%s no longer reaches offset %d: reading it from %d", where, wanted, first, extra=at
            )

    @property
    def sees_posts(self) -> bool:
        """Without this, an empty assignment is no sign that other workers have the partitions."""
        return bool(self.member.partitions_for_topic(self._settings.posts_topic))

    async def positions(self) -> dict[TopicPartition, int]:
        """The next offset to fetch, in each assigned partition."""

        async def read() -> dict[TopicPartition, int]:
            return {p: await self.member.position(p) for p in self.member.assignment()}

        return await self.on_thread(read())

    # Committing

    async def commit(self, topics: object = None, start_new_transaction: bool = True) -> bool:
        """Faust calls this on a timer. What fails to commit is tried again on the next call."""
        async with self._committing:
            ledger = self.ledger
            if not (offsets := dict(ledger.uncommitted)):
                return True
            try:
                async with asyncio.timeout(_COMMIT_SECONDS):
                    await self.on_thread(
                        self.member.commit({TopicPartition(*p): at for p, at in offsets.items()})
                    )
            except (TimeoutError, errors.CommitFailedError, errors.IllegalStateError) as error:
                log.warning("Offsets not committed (%s): posts may repeat", type(error).__name__)
                return False
            ledger.committed(offsets)
            self.on_commit()
            return True

    # Rebalancing. Faust's own steps serve tables, and clear queues and seek while records flow.

    async def on_partitions_revoked(self, revoked: set[TP]) -> None:
        await self._settle()
        # aiokafka now drops what it has fetched, and goes back to the committed offsets.
        self.ledger = Ledger()

    async def on_partitions_assigned(self, assigned: set[TP], generation_id: int = 0) -> None:
        await self.app.topics.on_partitions_assigned(assigned)
        self.ledger.assigned.set()
        log.info("Ready, with %d partitions", len(assigned))

    async def leave(self) -> bool:
        """Take no more posts, finish those in hand, and commit. False if the commit failed."""
        self._leaving = True
        return await self._settle()

    async def _settle(self) -> bool:
        self.ledger.close()
        await self._drain()
        return await self.commit()


async def commit_start(settings: WorkerSettings) -> None:
    """Give a new group its starting offsets at once.

    With `latest` and nothing committed, each restart would skip to the end again. A group with any
    commit is not new: it reads a partition that it has never seen from the beginning.
    """
    inputs = [settings.posts_topic, settings.retries]
    if await has_commits(settings, settings.group, inputs):
        return
    partitions = await partitions_of(settings, inputs)
    async with new_consumer(settings, group_id=settings.group) as consumer:
        offsets = await consumer.beginning_offsets(partitions)
        if settings.start == "latest":
            posts = [p for p in partitions if p.topic == settings.posts_topic]
            offsets |= await consumer.end_offsets(posts)
        consumer.assign(partitions)
        # Refused when the group has members, whose start was settled before they joined.
        with suppress(errors.CommitFailedError):
            await consumer.commit(offsets)
