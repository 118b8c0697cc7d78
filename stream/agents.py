"""The path of a post through a worker: parse, download, assess, match, judge, publish, finish."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from memetag.models.assessment import Assessment
from memetag.models.errors import BadPost
from memetag.models.post import Content, Envelope
from memetag.models.verdict import Verdict
from memetag.stream import logs, metrics
from memetag.stream.bank.replica import Replica
from memetag.stream.block_guard import BlockGuard
from memetag.stream.inference.assessor import Assessor, Finding
from memetag.stream.inference.batching import Room
from memetag.stream.inference.inference import Inference
from memetag.stream.kafka.ledger import Ticket
from memetag.stream.kafka.outbox import Outbox
from memetag.stream.settings import WorkerSettings
from memetag.stream.wire.links import CUT_SHORT, MAX_BACKOFF_SECONDS, Links, Unavailable
from memetag.stream.wire.parser import Link, Parser
from memetag.stream.wire.records import Record, Trail

# Beside those in the models, enough to keep them fed, and few enough to finish within a drain.
_MORE_POSTS_IN_HAND = 16
_IMAGE_BYTES_IN_HAND = 48 * 2**20
_IMAGE_BYTES_FOR_EACH_THREAD = 4 * 2**20  # a phone's photo
_HEAVY_POSTS_IN_HAND = 1024

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Post:
    record: Record  # as it was first posted
    ticket: Ticket
    trail: Trail | None  # if it came through the retry topic
    envelope: Envelope
    body: Content | Link | BadPost


class Posts:
    """A post that needs work is a task, which holds up nothing but its partition's commit.

    Reposts that come together are answered together, since a task would cost more than they do.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        tasks: asyncio.TaskGroup,
        *,
        links: Links,
        assessor: Assessor,
        inference: Inference,
        replica: Replica,
        outbox: Outbox,
    ) -> None:
        self._settings = settings
        self._tasks = tasks
        self._links = links
        self._assessor = assessor
        self._inference = inference
        self._replica = replica
        self._outbox = outbox
        self._retries = settings.retries
        self._parser = Parser(settings)
        self._guard = BlockGuard(settings.max_block_rate)
        self.seats = inference.capacity + max(inference.capacity, _MORE_POSTS_IN_HAND)
        self.image_bytes = max(
            _IMAGE_BYTES_IN_HAND, inference.current.threads * _IMAGE_BYTES_FOR_EACH_THREAD
        )
        self._room = Room(self.seats, self.image_bytes)
        # A post that proves heavy moves here, so that its seat is free while it waits.
        self._heavy_room = Room(_HEAVY_POSTS_IN_HAND, self.image_bytes)
        self._in_hand: set[asyncio.Task[None]] = set()
        self._downloads: set[asyncio.Timeout] = set()

    async def admit(self, fetched: Sequence[tuple[Record, Ticket]]) -> None:
        """Start on one partition's records, each once there is room for it.

        They start in order, so what a drain leaves has no verdicts among it to be repeated.
        """
        ledger = fetched[0][1].ledger
        if ledger.closed:
            return  # they go to their partition's next owner
        posts = [self._open(record, ticket) for record, ticket in fetched]
        keys = [post.body.key for post in posts if isinstance(post.body, Content)]
        stored = await self._assessor.stored(keys) if len(keys) > 1 else {}
        reposts: list[tuple[_Post, Verdict]] = []
        for post in posts:
            if ledger.closed:
                return
            if verdict := self._repost(post, stored):
                reposts.append((post, verdict))
            if reposts and (not verdict or post is posts[-1]):
                metrics.CACHE.labels("scores").inc(len(reposts))
                self._start(self._publish(reposts))
                reposts = []
            if not verdict:
                await self._admit(post)

    async def drain(self) -> None:
        """With the ledger closed, finish the posts in hand. What is late is left for redelivery."""
        for download in self._downloads:
            if not download.expired():
                download.reschedule(0)
        if self._in_hand:
            _, late = await asyncio.wait(self._in_hand, timeout=self._settings.drain_timeout)
            if late:
                log.warning("%d posts were not finished in time, and will come again", len(late))
                for task in late:
                    task.cancel()
                await asyncio.wait(late)

    def _open(self, record: Record, ticket: Ticket) -> _Post:
        trail = Trail.read(record) if record.source.topic == self._retries else None
        if trail:
            record = trail.restore(record)
        parsed = self._parser.parse(record)
        return _Post(record, ticket, trail, parsed.envelope, parsed.body)

    def _repost(self, post: _Post, stored: dict[str, Finding]) -> Verdict | None:
        """The verdict, if that is all that the post needs."""
        if not isinstance(post.body, Content) or not (finding := stored.get(post.body.key)):
            return None
        if finding.bundle is not self._inference.current or self._teaches(post.body, finding):
            return None
        return self._verdict(post, post.body, finding)

    async def _admit(self, post: _Post) -> None:
        if isinstance(post.body, Link):
            self._start(self._download(post, post.body))
        elif isinstance(post.body, BadPost):
            self._start(self._refuse(post, post.body))
        else:
            await self._room.enter(len(post.body.image), line=post.ticket.partition)
            if post.ticket.ledger.closed:
                self._room.leave(len(post.body.image))
            else:
                self._start(self._judge(post, post.body))

    def _start(self, work: Coroutine[None, None, None]) -> None:
        task = self._tasks.create_task(work)
        self._in_hand.add(task)
        task.add_done_callback(self._in_hand.discard)

    async def _judge(self, post: _Post, content: Content, cut_short: bool = False) -> None:
        """The post has entered the room."""
        if post.trail and not post.trail.failures:  # replayed by an operator
            self._inference.forgive(content)
        room = self._room

        async def move_aside() -> None:
            nonlocal room
            await self._heavy_room.enter(len(content.image))
            room.leave(len(content.image))
            room = self._heavy_room

        try:
            finding = await self._assessor.assess(content, move_aside)
            if not cut_short and self._teaches(content, finding):
                await self._teach(content, finding)
        finally:
            room.leave(len(content.image))
        if cut_short and isinstance(found := finding.result, Assessment):
            found = found.model_copy(update={"unexamined": (*found.unexamined, CUT_SHORT)})
            finding = replace(finding, result=found)
        await self._publish([(post, self._verdict(post, content, finding))])

    def _teaches(self, content: Content, finding: Finding) -> bool:
        """Whether the bank blocks this image without yet knowing how to tell its copies."""
        return isinstance(finding.result, Assessment) and bool(
            self._replica.completed(content.sha256, finding.result)
        )

    async def _teach(self, content: Content, finding: Finding) -> None:
        if content.overlay_text:
            finding = await self._assessor.assess(Content(image=content.image))
        if isinstance(finding.result, Assessment):
            await self._replica.complete(content.sha256, finding.result)

    def _verdict(self, post: _Post, content: Content, finding: Finding) -> Verdict:
        judge, result = finding.bundle.judge, finding.result
        match = self._replica.bank.match(content.sha256, result, content.overlay_text)
        return judge.verdict(
            post.envelope,
            content,
            result,
            cached=finding.cached,
            match=match,
            holds=self._guard.holds,
        )

    async def _refuse(self, post: _Post, problem: BadPost) -> None:
        verdict = self._inference.current.judge.verdict(post.envelope, None, problem)
        await self._publish([(post, verdict)])

    async def _publish(self, judged: Sequence[tuple[_Post, Verdict]]) -> None:
        await self._outbox.publish([(verdict, post.record) for post, verdict in judged])
        for post, _ in judged:
            post.ticket.ledger.finish(post.ticket)

    async def _download(self, post: _Post, link: Link) -> None:
        try:
            fetched = await self._fetch_or_postpone(post, link)
        except BadPost as problem:
            await self._refuse(post, problem)
            return
        if fetched is None:
            post.ticket.ledger.finish(post.ticket)  # it lives on in the retry topic
        else:
            await self._judge(post, *fetched)

    async def _fetch_or_postpone(self, post: _Post, link: Link) -> tuple[Content, bool] | None:
        """The image, which has then entered the room, and whether it is cut short.

        Or None, with the post in the retry topic.
        """
        record, trail = post.record, post.trail or Trail.start(post.record)
        try:
            async with self._until_drain(post.ticket):
                # Capped, in case the clock of the worker that set it runs ahead.
                await asyncio.sleep(min((trail.due or 0) - time.time(), MAX_BACKOFF_SECONDS))
                async with self._links.download(link.url, trail) as download:
                    await self._room.enter(download.file.tell(), line=post.ticket.partition)
                    download.file.seek(0)
                    content = Content(image=download.file.read(), overlay_text=link.overlay_text)
                    return content, download.cut_short
        except Unavailable as failure:
            trail = self._links.postpone(trail, failure)
            extra = logs.about(record, seldom=True)
            log.warning("Downloads are failing, and will be retried: %s", failure, extra=extra)
        except TimeoutError:
            log.debug("Handing on a download that the drain cut short", extra=logs.about(record))
        if await self._outbox.retry(record, trail):
            return None
        raise BadPost("url_unavailable", "The download failed; the post is too large to retry.")

    @asynccontextmanager
    async def _until_drain(self, ticket: Ticket) -> AsyncIterator[None]:
        """Raises TimeoutError in a drain, so that a slow download never holds back a commit."""
        async with asyncio.timeout(0 if ticket.ledger.closed else None) as download:
            self._downloads.add(download)
            try:
                yield
            finally:
                self._downloads.discard(download)
