"""The Faust agent, and the path of a post through a worker. Start at `Posts.moderate`.

Moderators' decisions come another way, so that they never wait behind posts: `bank/feedback.py`.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial

from faust.types import StreamT
from mode import CrashingSupervisor

from memetag.models.assessment import Assessment
from memetag.models.errors import BadPost
from memetag.models.post import Content
from memetag.models.verdict import Verdict
from memetag.stream import metrics
from memetag.stream.bank.replica import Replica
from memetag.stream.block_guard import BlockGuard
from memetag.stream.inference.assessor import Assessed, Assessor
from memetag.stream.inference.batching import Limiter, Slot
from memetag.stream.kafka.consumer import App, Delivery
from memetag.stream.kafka.ledger import Partition, Shares, Ticket
from memetag.stream.kafka.outbox import Outbox
from memetag.stream.settings import WorkerSettings
from memetag.stream.wire.links import CUT_SHORT, MAX_BACKOFF_SECONDS, Links, Unavailable, postponed
from memetag.stream.wire.parser import Link, ParsedPost, Parser
from memetag.stream.wire.records import History, Record

# Beside those in the models, enough to keep them fed, and few enough to finish within a drain.
_MORE_SLOTS = 16
_HEAVY_SLOTS = 1024
_OPEN_RECORDS = 1024
_IMAGE_BYTES_IN_HAND = 48 * 2**20
_IMAGE_BYTES_FOR_EACH_THREAD = 4 * 2**20  # a phone's photo

log = logging.getLogger(__name__)


def faust_app(settings: WorkerSettings, posts: "Posts") -> App:
    app = App(settings, posts.shares, posts.drain)
    topics = app.topic(settings.posts_topic, settings.retries, acks=False, allow_empty=True)

    @app.agent(topics, name="memetag.posts", supervisor_strategy=CrashingSupervisor)
    async def posts_agent(stream: StreamT[bytes]) -> None:
        async for event in stream.events():
            assert isinstance(event.message, Delivery)
            # Taken from the message, which Faust holds until the next one comes.
            posts.tasks.create_task(posts.admit(event.message.take()))

    return app


@dataclass(eq=False)
class Posts:
    """A post that needs work is a task, which holds up nothing but its partition's commit."""

    settings: WorkerSettings
    tasks: asyncio.TaskGroup
    links: Links
    assessor: Assessor
    replica: Replica
    outbox: Outbox

    def __post_init__(self) -> None:
        self._inference = inference = self.assessor.inference
        self._parser = Parser(self.settings)
        self._guard = BlockGuard(self.settings.max_block_rate)
        slots = inference.capacity + max(inference.capacity, _MORE_SLOTS)
        size = max(_IMAGE_BYTES_IN_HAND, inference.current.threads * _IMAGE_BYTES_FOR_EACH_THREAD)
        self._slots, self._heavy_slots = Limiter(slots, size), Limiter(_HEAVY_SLOTS, size)
        records, retries = max(_OPEN_RECORDS, 2 * slots), self.settings.retries
        self.shares = Shares(records=records, total_bytes=size, retries_topic=retries)
        self._in_order: defaultdict[Partition, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._in_hand: set[asyncio.Task[None]] = set()
        self._downloads: set[asyncio.Timeout] = set()

    async def moderate(self, post: ParsedPost, ticket: Ticket, slot: Slot) -> None:
        """One post, from its parsed record to its published verdict. `slot` bounds its memory."""
        content, cut_short = post.body, False
        with slot:
            # Download.
            if isinstance(content, Link):
                if not (downloaded := await self._download(post.record, content, ticket, slot)):
                    return ticket.ledger.finish(ticket)  # it lives on in the retry topic
                content, cut_short = downloaded
            if isinstance(content, BadPost):
                verdict = self._inference.current.judge.verdict(post.envelope, None, content)
                return await self._publish([(verdict, post.record, ticket)])

            # Assess: from a copy in flight, from Redis, or by the models (`models/pipeline.py`).
            if post.record.history and not post.record.history.failures:  # an operator's replay
                self._inference.forgive(content)
            assessed = await self.assessor.assess(content, partial(self._to_heavy, content, slot))
            if cut_short and isinstance(found := assessed.result, Assessment):
                found = found.model_copy(update={"unexamined": (*found.unexamined, CUT_SHORT)})
                assessed = replace(assessed, result=found)

            # If the bank blocks these bytes alone, give it the hash and words that find copies.
            elif self.replica.completions(content.sha256, assessed.result):
                await self._complete_bank(content, assessed)

        # Match the bank, apply the policy, publish, and let the offset be committed.
        verdict = self._verdict(post, content, assessed)
        return await self._publish([(verdict, post.record, ticket)])

    async def admit(self, fetched: Sequence[tuple[Record, Ticket]]) -> None:
        """Start on one partition's records, each once it has a slot.

        They start in order, so what a drain leaves has no verdicts among it to be repeated.
        Reposts that come together are answered together, since a task costs more than they do.
        """
        ledger, partition = fetched[0][1].ledger, fetched[0][1].partition
        async with self._in_order[partition]:
            if ledger.closed:
                return  # they go to their partition's next owner
            posts = [(self._parse(record), ticket) for record, ticket in fetched]
            keys = [post.body.key for post, _ in posts if isinstance(post.body, Content)]
            stored = await self.assessor.stored(keys) if len(keys) > 1 else {}
            reposts: list[tuple[Verdict, Record, Ticket]] = []
            for post, ticket in posts:
                if ledger.closed:
                    return
                if verdict := self._repost(post, stored):
                    reposts.append((verdict, post.record, ticket))
                if reposts and (not verdict or ticket is posts[-1][1]):
                    metrics.CACHE.labels("scores").inc(len(reposts))
                    self._start(self._publish(reposts))
                    reposts = []
                if not verdict:
                    await self._begin(post, ticket)
        ledger.admitting[partition] -= 1

    async def drain(self) -> None:
        """With the ledger closed, finish the posts in hand. What is late is left for redelivery."""
        for download in self._downloads:
            if not download.expired():
                download.reschedule(0)
        if self._in_hand:
            _, late = await asyncio.wait(self._in_hand, timeout=self.settings.drain_timeout)
            if late:
                log.warning("%d posts were not finished in time, and will come again", len(late))
                for task in late:
                    task.cancel()
                await asyncio.wait(late)

    def _parse(self, record: Record) -> ParsedPost:
        if record.source.topic == self.settings.retries and (history := History.read(record)):
            record = history.restore(record)
        return self._parser.parse(record)

    def _repost(self, post: ParsedPost, stored: dict[str, Assessed]) -> Verdict | None:
        """The verdict, if that is all that the post needs."""
        if not isinstance(content := post.body, Content) or not (known := stored.get(content.key)):
            return None
        outdated = known.bundle is not self._inference.current
        if outdated or self.replica.completions(content.sha256, known.result):
            return None
        return self._verdict(post, content, known)

    async def _begin(self, post: ParsedPost, ticket: Ticket) -> None:
        slot = Slot()  # empty for a link, until its image has come
        if isinstance(post.body, Content):
            slot = await self._slots.acquire(len(post.body.image), ticket.partition)
        if ticket.ledger.closed:
            slot.close()
        else:
            self._start(self.moderate(post, ticket, slot))

    def _start(self, work: Coroutine[None, None, None]) -> None:
        task = self.tasks.create_task(work)
        self._in_hand.add(task)
        task.add_done_callback(self._in_hand.discard)

    async def _to_heavy(self, content: Content, slot: Slot) -> None:
        """A post that proves heavy changes slots, so that others go on while it waits."""
        heavy = await self._heavy_slots.acquire(len(content.image))
        slot.close()
        slot.push(heavy)

    async def _complete_bank(self, content: Content, assessed: Assessed) -> None:
        overlaid = bool(content.overlay_text)
        await self.replica.complete(content.sha256, assessed.result, overlaid=overlaid)
        if overlaid and (block := self.replica.incomplete(content.sha256)) and block.text is None:
            bare = await self.assessor.assess(Content(image=content.image))
            await self.replica.complete(content.sha256, bare.result)

    def _verdict(self, post: ParsedPost, content: Content, assessed: Assessed) -> Verdict:
        judge, result, holds = assessed.bundle.judge, assessed.result, self._guard.holds
        match = self.replica.bank.match(content.sha256, result, content.overlay_text)
        return judge.verdict(
            post.envelope, content, result, cached=assessed.cached, match=match, holds=holds
        )

    async def _publish(self, judged: Sequence[tuple[Verdict, Record, Ticket]]) -> None:
        await self.outbox.publish([(verdict, record) for verdict, record, _ in judged])
        for *_, ticket in judged:
            ticket.ledger.finish(ticket)

    async def _download(
        self, record: Record, link: Link, ticket: Ticket, slot: Slot
    ) -> tuple[Content | BadPost, bool] | None:
        """The image and whether it is cut short. Or None, with the post in the retry topic."""
        history = record.history or History.start(record)

        async def take_slot(size: int) -> None:
            slot.push(await self._slots.acquire(size, ticket.partition))

        try:
            async with self._until_drain(ticket):
                # Capped, in case the clock of the worker that set it runs ahead.
                await asyncio.sleep(min((history.due or 0) - time.time(), MAX_BACKOFF_SECONDS))
                image, cut_short = await self.links.download(link.url, history, take_slot)
                return Content(image=image, overlay_text=link.overlay_text), cut_short
        except BadPost as problem:
            return problem, False
        except Unavailable as failure:
            history = postponed(history, failure)
            extra = record.for_log(seldom=True)
            log.warning("Downloads are failing, and will be retried: %s", failure, extra=extra)
        except TimeoutError:
            log.debug("Handing on a download that the drain interrupted", extra=record.for_log())
        if await self.outbox.retry(record, history):
            return None
        too_large = "The download failed; the post is too large to retry."
        return BadPost("url_unavailable", too_large), False

    @asynccontextmanager
    async def _until_drain(self, ticket: Ticket) -> AsyncIterator[None]:
        """Raises TimeoutError in a drain, so that a slow download never holds back a commit."""
        async with asyncio.timeout(0 if ticket.ledger.closed else None) as download:
            self._downloads.add(download)
            try:
                yield
            finally:
                self._downloads.discard(download)
