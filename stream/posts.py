"""The path of a post through a worker: parse, download, assess, judge, publish, finish."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager

from memetag.models.errors import BadPost
from memetag.models.post import Content, Envelope
from memetag.stream.assessor import Assessor, Finding
from memetag.stream.batching import Room
from memetag.stream.cache import Cache
from memetag.stream.inference import Inference
from memetag.stream.ledger import Ticket
from memetag.stream.links import MAX_BACKOFF_SECONDS, Links, Unavailable
from memetag.stream.outbox import Outbox
from memetag.stream.records import Record, Trail
from memetag.stream.settings import WorkerSettings
from memetag.stream.wire import Link, Parser

# Enough to keep both lanes of the models fed, and few enough to finish within a drain.
_BATCHES_IN_HAND = 4
_IMAGE_BYTES_IN_HAND = 48 * 2**20

log = logging.getLogger(__name__)


class Posts:
    """Each post is a task of its own, so a slow one holds up nothing but its partition's commit."""

    def __init__(
        self,
        settings: WorkerSettings,
        tasks: asyncio.TaskGroup,
        *,
        links: Links,
        cache: Cache,
        inference: Inference,
        outbox: Outbox,
    ) -> None:
        self._settings = settings
        self._tasks = tasks
        self._links = links
        self._inference = inference
        self._outbox = outbox
        self._parser = Parser(settings)
        self._assessor = Assessor(cache, inference)
        self._room = Room(_BATCHES_IN_HAND * settings.batch_size, _IMAGE_BYTES_IN_HAND)
        self._in_hand: set[asyncio.Task[None]] = set()
        self._downloads: set[asyncio.Timeout] = set()
        self._quiet_until = 0.0

    async def admit(self, record: Record, ticket: Ticket) -> None:
        """Start on a record, once there is room for it."""
        if ticket.ledger.closed:
            return  # it goes to its partition's next owner
        trail = Trail.read(record) if record.source.topic == self._settings.retries else None
        if trail:
            record = trail.restore(record)
        post = self._parser.parse(record)
        if isinstance(post.body, Link):
            work = self._download(record, post.envelope, post.body, trail, ticket)
        elif isinstance(post.body, BadPost):
            work = self._publish(record, post.envelope, None, Finding(post.body), ticket)
        else:
            await self._room.enter(len(post.body.image))
            if ticket.ledger.closed:
                self._room.leave(len(post.body.image))
                return
            if trail:  # replayed by an operator
                self._inference.forgive(post.body)
            work = self._judge(record, post.envelope, post.body, ticket)
        self._start(work)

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

    def _start(self, work: Coroutine[None, None, None]) -> None:
        task = self._tasks.create_task(work)
        self._in_hand.add(task)
        task.add_done_callback(self._in_hand.discard)

    async def _judge(
        self, record: Record, envelope: Envelope, content: Content, ticket: Ticket
    ) -> None:
        """The post has entered the room."""
        try:
            finding = await self._assessor.assess(content)
        finally:
            self._room.leave(len(content.image))
        await self._publish(record, envelope, content.sha256, finding, ticket)

    async def _publish(
        self,
        record: Record,
        envelope: Envelope,
        sha256: str | None,
        finding: Finding,
        ticket: Ticket,
    ) -> None:
        judge = self._inference.loaded.judge
        verdict = judge.verdict(envelope, sha256, finding.result, cached=finding.cached)
        await self._outbox.publish(verdict, record)
        ticket.ledger.finish(ticket)

    async def _download(
        self, record: Record, envelope: Envelope, link: Link, trail: Trail | None, ticket: Ticket
    ) -> None:
        replayed = trail is not None and not trail.failures
        try:
            image = await self._fetch_or_postpone(
                record, link, trail or Trail.start(record), ticket
            )
        except BadPost as problem:
            await self._publish(record, envelope, None, Finding(problem), ticket)
            return
        if image is None:
            ticket.ledger.finish(ticket)  # it lives on in the retry topic
            return
        content = Content(image=image, overlay_text=link.overlay_text)
        if replayed:
            self._inference.forgive(content)
        await self._judge(record, envelope, content, ticket)

    async def _fetch_or_postpone(
        self, record: Record, link: Link, trail: Trail, ticket: Ticket
    ) -> bytes | None:
        """The image, which has then entered the room; or None, with the post in the retry topic."""
        try:
            async with self._until_drain(ticket):
                # Capped, in case the clock of the worker that set it runs ahead.
                await asyncio.sleep(min((trail.due or 0) - time.time(), MAX_BACKOFF_SECONDS))
                async with self._links.download(link.url, first_try=not trail.failures) as file:
                    await self._room.enter(file.tell())
                    file.seek(0)
                    return file.read()
        except Unavailable as failure:
            trail = self._links.postpone(trail, failure)
            if time.monotonic() > self._quiet_until:
                self._quiet_until = time.monotonic() + 30
                log.warning("Downloads are failing, and will be retried: %s", failure)
        except TimeoutError:
            log.debug("Handing on %s, which the drain cut short", record.source)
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
