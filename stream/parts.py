"""The path of one part of a post, or of a caption, up to its assessment. Start at `Parts.examine`.

Each has a slot of its own and gives it back when it is done. So the parts of a post never wait for
each other's slots. A post's links together hold no more memory than the largest image does.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal
from weakref import WeakValueDictionary

from memetag.models.assessment import Assessment
from memetag.models.bank.bank import Bank
from memetag.models.captions import Caption
from memetag.models.errors import BadPost
from memetag.models.judge import Judged
from memetag.models.post import MAX_IMAGE_BYTES, MAX_PARTS, Content, content_key
from memetag.stream import metrics
from memetag.stream.bank.replica import Replica
from memetag.stream.inference.assessor import Assessed, Assessor
from memetag.stream.inference.batching import Limiter, Slot
from memetag.stream.kafka.ledger import Ticket
from memetag.stream.wire.links import CUT_SHORT, MAX_BACKOFF_SECONDS, Links, Unavailable
from memetag.stream.wire.parser import Link
from memetag.stream.wire.records import History, LinkState, Record

# Beside those in the models, enough to keep them fed, and few enough to finish within a drain.
_MORE_SLOTS = 16
_HEAVY_SLOTS = 1024
_IMAGE_BYTES_IN_HAND = 48 * 2**20
_IMAGE_BYTES_FOR_EACH_THREAD = 4 * 2**20  # a phone's photo

log = logging.getLogger(__name__)

Piece = Content | Link | Caption | BadPost  # a part or a caption, as it was parsed


@dataclass(frozen=True, slots=True)
class Examined:
    """All that is kept of a piece, which is never its image."""

    assessed: Assessed
    sha256: str | None = None
    overlay_text: str | None = None
    link: LinkState | None = None
    waiting: Literal["failed", "interrupted"] | None = None  # its download is to be tried again


class Parts:
    def __init__(
        self,
        links: Links,
        assessor: Assessor,
        replica: Replica,
        keep_download: Callable[[Record, Content], None] | None = None,
    ) -> None:
        self._keep_download = keep_download
        self._links, self._assessor, self._replica = links, assessor, replica
        self._inference = inference = assessor.inference
        self.slots = inference.capacity + max(inference.capacity, _MORE_SLOTS)
        photos = inference.current.threads * _IMAGE_BYTES_FOR_EACH_THREAD
        self.total_bytes = max(_IMAGE_BYTES_IN_HAND, photos)
        self._slots = Limiter(self.slots, self.total_bytes)
        self._heavy_slots = Limiter(_HEAVY_SLOTS, self.total_bytes)
        self._shares: WeakValueDictionary[Ticket, Limiter] = WeakValueDictionary()
        self._downloads: set[asyncio.Timeout] = set()

    async def slot_for(self, piece: Piece, ticket: Ticket) -> Slot:
        """Empty for a link, until its image has come."""
        if isinstance(piece, Link | BadPost):
            return Slot()
        return await self._slots.acquire(_size(piece), ticket.partition)

    async def examine(self, piece: Piece, record: Record, ticket: Ticket, slot: Slot) -> Examined:
        if isinstance(piece, BadPost):
            return Examined(self._failed(piece.code, piece.message))
        if not isinstance(piece, Link):
            return await self._assess(piece, record, slot)

        # What an earlier try of this post has finished.
        history = record.history or History.start(record)
        before = (history.links or {}).get(piece.name, LinkState())
        if known := await self._recall(piece, before):
            return known

        # Download, and assess.
        share = self._shares.setdefault(ticket, Limiter(MAX_PARTS, MAX_IMAGE_BYTES))
        with ExitStack() as of_share:

            async def take_slot(size: int) -> None:
                of_share.push(await share.acquire(size))
                slot.push(await self._slots.acquire(size, ticket.partition))

            try:
                history = history.model_copy(update={"code": before.code})
                content, cut_short = await self._download(piece, history, ticket, take_slot)
            except BadPost as problem:
                error = problem.code, problem.message
                return Examined(self._failed(*error), link=LinkState(error=error))
            except Unavailable as failure:
                extra = record.for_log(seldom=True)
                log.warning("Downloads are failing, and will be retried: %s", failure, extra=extra)
                for_now = self._failed("url_unavailable", f"{failure}; it is being retried.")
                return Examined(for_now, link=LinkState(code=failure.code), waiting="failed")
            except TimeoutError:
                log.debug("Handing on a download that a drain interrupted", extra=record.for_log())
                for_now = self._failed("url_unavailable", "The download is being retried.")
                return Examined(for_now, link=before, waiting="interrupted")
            examined = await self._assess(content, record, slot, cut_short)
            if self._keep_download:
                self._keep_download(record, content)
            return examined

    def interrupt_downloads(self) -> None:
        for download in self._downloads:
            if not download.expired():
                download.reschedule(0)

    async def _assess(
        self, content: Content | Caption, record: Record, slot: Slot, cut_short: bool = False
    ) -> Examined:
        """From a copy in flight, from Redis, or by the models (`models/pipeline.py`)."""
        if record.history and not record.history.failures:  # an operator's replay
            self._inference.forgive(content)
        assessed = await self._assessor.assess(content, partial(self._to_heavy, content, slot))
        if isinstance(content, Caption):
            return Examined(assessed)
        if cut_short:
            assessed = _cut_short(assessed)
        # If the bank blocks these bytes alone, give it the hash and words that find copies.
        elif self._replica.completions(content.sha256, assessed.result):
            await self._complete_bank(content, assessed)
        result = assessed.result
        error = (result.code, result.message) if isinstance(result, BadPost) else None
        link = LinkState(sha256=content.sha256, cut_short=cut_short or None, error=error)
        return Examined(assessed, content.sha256, content.overlay_text, link)

    async def _recall(self, link: Link, before: LinkState) -> Examined | None:
        """None if it is still to be done, or if Redis has lost it."""
        if before.error:
            overlay = link.overlay_text if before.sha256 else None
            return Examined(self._failed(*before.error), before.sha256, overlay, before)
        if not before.sha256:
            return None
        key = content_key(before.sha256, link.overlay_text)
        if not (assessed := (await self._assessor.stored([key])).get(key)):
            return None
        metrics.CACHE.labels("scores").inc()
        assessed = _cut_short(assessed) if before.cut_short else assessed
        return Examined(assessed, before.sha256, link.overlay_text, before)

    async def _download(
        self,
        link: Link,
        history: History,
        ticket: Ticket,
        take_slot: Callable[[int], Awaitable[None]],
    ) -> tuple[Content, bool]:
        """The image and whether it is cut short. Raises BadPost, Unavailable or TimeoutError."""
        async with self._until_drain(ticket):
            # Capped, in case the clock of the worker that set it runs ahead.
            await asyncio.sleep(min((history.due or 0) - time.time(), MAX_BACKOFF_SECONDS))
            image, cut_short = await self._links.download(link.url, history, take_slot)
        return Content(image=image, overlay_text=link.overlay_text), cut_short

    @asynccontextmanager
    async def _until_drain(self, ticket: Ticket) -> AsyncIterator[None]:
        """Raises TimeoutError in a drain, so that a slow download never holds back a commit."""
        async with asyncio.timeout(0 if ticket.ledger.closed else None) as download:
            self._downloads.add(download)
            try:
                yield
            finally:
                self._downloads.discard(download)

    async def _to_heavy(self, content: Content | Caption, slot: Slot) -> None:
        """A part that proves heavy changes slots, so that others go on while it waits."""
        heavy = await self._heavy_slots.acquire(_size(content))
        slot.close()
        slot.push(heavy)

    async def _complete_bank(self, content: Content, assessed: Assessed) -> None:
        replica, overlaid = self._replica, bool(content.overlay_text)
        await replica.complete(content.sha256, assessed.result, overlaid=overlaid)
        if overlaid and (block := replica.incomplete(content.sha256)) and block.text is None:
            bare = await self._assessor.assess(Content(image=content.image))
            await replica.complete(content.sha256, bare.result)

    def _failed(self, code: str, message: str) -> Assessed:
        return Assessed(self._inference.current, BadPost(code, message))


def judged_part(assessed: Assessed, sha256: str | None, overlay: str | None, bank: Bank) -> Judged:
    """Match it against the bank, and apply the policy of the bundle that assessed it."""
    judge, result = assessed.bundle.judge, assessed.result
    match = bank.match(sha256, result, overlay)
    return judge.part(sha256, overlay, result, cached=assessed.cached, match=match)


def _size(content: Content | Caption) -> int:
    return len(content.text if isinstance(content, Caption) else content.image)


def _cut_short(assessed: Assessed) -> Assessed:
    if not isinstance(found := assessed.result, Assessment):
        return assessed
    unexamined = tuple(sorted({*found.unexamined, CUT_SHORT}))
    return replace(assessed, result=found.model_copy(update={"unexamined": unexamined}))
