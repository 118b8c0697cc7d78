"""The Faust agent, and the path of a post through a worker. Start at `Posts.moderate`.

Moderators' decisions come another way, so that they never wait behind posts: `bank/feedback.py`.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from faust.types import StreamT
from mode import CrashingSupervisor

from memetag.models.errors import BadPost, SetupError
from memetag.models.judge import Judged
from memetag.models.opinion.opinions import Opinion, with_opinions
from memetag.models.post import Content
from memetag.models.verdict import Verdict
from memetag.stream import metrics
from memetag.stream.block_guard import BlockGuard
from memetag.stream.cases.changes import LoggedReplica
from memetag.stream.cases.publisher import Decided, Publisher
from memetag.stream.inference.assessor import Assessed, Assessor
from memetag.stream.inference.batching import Slot
from memetag.stream.kafka.consumer import App, Delivery
from memetag.stream.kafka.ledger import Partition, Shares, Ticket
from memetag.stream.kafka.outbox import Outbox
from memetag.stream.parts import Examined, Parts, Piece, judged_part
from memetag.stream.reposts import Repost, Reposts
from memetag.stream.second_opinion import Answers, SecondOpinions, unloaded
from memetag.stream.settings import WorkerSettings
from memetag.stream.wire.links import CROWDED, Links, postponed
from memetag.stream.wire.parser import Link, ParsedPost, Parser
from memetag.stream.wire.records import History, Record

_OPEN_RECORDS = 1024
_SCHEMA_RETRY_SECONDS = 1
_NOT_RETRIED = BadPost("url_unavailable", "The download failed; the post is too large to retry.")
_FROM_SCORES = metrics.CACHE.labels("scores")

log = logging.getLogger(__name__)
_Result = TypeVar("_Result")


def faust_app(settings: WorkerSettings, posts: "Posts") -> App:
    app = App(settings, posts.shares, posts.drain)
    # A restart would not bring a Schema Registry back, so waiting for one is no stall.
    posts.on_progress = lambda: app.reader.on_commit()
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
    replica: LoggedReplica
    outbox: Outbox
    publisher: Publisher

    def __post_init__(self) -> None:
        self._inference = self.assessor.inference
        self._parser = Parser(self.settings)
        self.on_progress: Callable[[], None] = lambda: None
        self._inference.on_trial = lambda: self.on_progress()  # it is sure to end
        self._guard = BlockGuard(self.settings.max_block_rate)
        asks = self.settings.second_opinion_url
        self._opinions = SecondOpinions(self.settings, self.assessor) if asks else None
        keep = self._opinions.keep if self._opinions else None
        self._parts = parts = Parts(self.links, self.assessor, self.replica, keep)
        records, retries = max(_OPEN_RECORDS, 2 * parts.slots), self.settings.retries
        self.shares = Shares(records=records, total_bytes=parts.total_bytes, retries_topic=retries)
        self._in_order: defaultdict[Partition, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._reposts = Reposts(self._inference, self.replica, self._guard.holds)
        self._leaving: dict[Answers | None, list[Repost]] = {}  # by what they wait for
        self._in_hand: set[asyncio.Task[object]] = set()

    async def moderate(
        self, post: ParsedPost, ticket: Ticket, begun: Sequence[asyncio.Task[Examined]]
    ) -> None:
        """One post, from its parsed record to its published verdict."""
        # Each part, and then the caption: download, Redis or the models (`Parts.examine`).
        examined = [await each for each in begun]
        # Links that prove to be reposts go out together, as those in their records do.
        alone = post.caption or post.record.history or self._opinions or ticket.ledger.closed
        if not alone and (seen := self._reposts.parts(examined)):
            return self._repost(post, ticket, seen, {})

        # Match each against the bank, and apply the policy to it.
        position = self.replica.position  # a later decision will revise it
        parts, caption = await self._judge(post, ticket, examined)

        # With a link that may yet come, the post lives on in the retry topic.
        history = _with_links(post, examined)
        if history and any(each.waiting for each in examined):
            if _is_news(post, examined):
                history = await self._announce(post, history, parts, caption, position)
            failed = any(each.waiting == "failed" for each in examined)
            if await self.outbox.retry(post.record, postponed(history) if failed else history):
                return ticket.ledger.finish(ticket)
            parts, caption = await self._judge(post, ticket, list(map(_given_up, examined)))

        # If in doubt, ask the large model. The post waits for it without its images.
        if self._opinions and (asked := await self._opinions.ask(post, parts, caption)):
            post = unloaded(post)
            answers = self._opinions.wait(asked, post, ticket, parts, caption)
            parts, caption = with_opinions(parts, caption, await answers)

        # Combine: the worst decides.
        verdict = self._verdict(post, parts, caption)

        # Give it a case, publish it, and let the offset be committed.
        if verdict.failure:
            await self.outbox.dead_letter_post(verdict, replace(post.record, history=history))
        await self._publish_if_new(Decided(verdict, post, parts, caption, position), history)
        return ticket.ledger.finish(ticket)

    async def admit(self, fetched: Sequence[tuple[Record, Ticket]]) -> None:
        """Start on one partition's records, each part once it has a slot.

        They start in order, so what a drain leaves has no verdicts among it to be repeated.
        Reposts that come together are answered together, since a task costs more than they do.
        """
        ledger, partition = fetched[0][1].ledger, fetched[0][1].partition
        async with self._in_order[partition]:
            if ledger.closed:
                return  # they go to their partition's next owner
            posts = []
            for record, ticket in fetched:
                while not (parsed := await self._parse(record)):
                    if ledger.closed:
                        return
                posts.append((parsed, _inline(parsed), ticket))
            keys = [image.key for _, images, _ in posts for image in images]
            stored = await self.assessor.stored(keys) if len(keys) > 1 else {}
            known = await self._opinions.stored(stored) if self._opinions else {}
            for post, images, ticket in posts:
                if ledger.closed:
                    return
                if parts := self._reposts.parts([_stored(image, stored) for image in images]):
                    _FROM_SCORES.inc(len(parts))
                    self._repost(post, ticket, parts, known)
                else:
                    await self._begin(post, ticket)
        ledger.admitting[partition] -= 1

    async def drain(self) -> None:
        """With the ledger closed, finish the posts in hand. What is late is left for redelivery."""
        self._parts.interrupt_downloads()
        if self._opinions:
            self._opinions.interrupt()
        try:
            async with asyncio.timeout(self.settings.drain_timeout):
                while self._in_hand:  # a post in hand may yet start on its caption's spans
                    await asyncio.wait(self._in_hand)
        except TimeoutError:
            log.warning("Some posts were not finished in time, and will come again")
            for task in (late := list(self._in_hand)):
                task.cancel()
            await asyncio.gather(*late, return_exceptions=True)

    async def _parse(self, record: Record) -> ParsedPost | None:
        """None, after a pause, if its schema cannot be had just now."""
        if record.source.topic == self.settings.retries and (history := History.read(record)):
            record = history.restore(record)
        try:
            return await self._parser.parse(record)
        except SetupError as error:
            log.error("Posts are waiting. %s", error, extra=record.for_log(seldom=True))
        metrics.SCHEMA_RETRIES.inc()
        self.on_progress()
        await asyncio.sleep(_SCHEMA_RETRY_SECONDS)
        return None

    def _repost(
        self, post: ParsedPost, ticket: Ticket, parts: tuple[Judged, ...], known: dict[str, Opinion]
    ) -> None:
        """It goes out with the others that are ready, or that wait for the same second opinion."""
        answers = None
        if self._opinions and (asked := self._opinions.ask_again(post, parts, known)):
            answers = self._opinions.wait(asked, post, ticket, parts, None)
        if awaited := answers if answers and not answers.done() else None:
            post = unloaded(post)
        if awaited not in self._leaving:
            self._leaving[awaited] = []
            self._start(self._publish_reposts(awaited))
        self._leaving[awaited].append(Repost(post, ticket, parts, answers, self.replica.position))

    async def _publish_reposts(self, awaited: Answers | None) -> None:
        try:
            if awaited:
                await awaited
        finally:
            reposts = self._leaving.pop(awaited)
        await self.publisher.publish([*map(self._reposts.decided, reposts)])
        for each in reposts:
            each.ticket.ledger.finish(each.ticket)

    async def _begin(self, post: ParsedPost, ticket: Ticket) -> None:
        begun = []
        for piece in (*post.parts, post.caption) if post.caption else post.parts:
            slot = await self._parts.slot_for(piece, ticket)
            if ticket.ledger.closed:
                return slot.close()  # Redis keeps what is begun for the partition's next owner
            begun.append(self._examine(piece, post, ticket, slot))
        self._start(self.moderate(post, ticket, begun))
        return None

    def _examine(
        self, piece: Piece, post: ParsedPost, ticket: Ticket, slot: Slot
    ) -> asyncio.Task[Examined]:
        task = self._start(self._parts.examine(piece, post.record, ticket, slot))
        task.add_done_callback(lambda _: slot.close())
        if len(post.parts) > 1:  # 20 heavy parts can take longer than a stall does
            task.add_done_callback(lambda _: self.on_progress())
        return task

    def _start(self, work: Coroutine[None, None, _Result]) -> asyncio.Task[_Result]:
        task = self.tasks.create_task(work)
        self._in_hand.add(task)
        task.add_done_callback(self._in_hand.discard)
        return task

    async def _judge(
        self, post: ParsedPost, ticket: Ticket, examined: Sequence[Examined]
    ) -> tuple[list[Judged], Judged | None]:
        images, bank = examined[: len(post.parts)], self.replica.bank
        parts = [judged_part(e.assessed, e.sha256, e.overlay_text, bank) for e in images]
        if not post.caption:
            return parts, None
        own = examined[-1].assessed
        if isinstance(post.caption, BadPost):
            return parts, judged_part(own, None, None, bank)
        judge = own.bundle.judge
        spans = [
            self._examine(span, post, ticket, await self._parts.slot_for(span, ticket))
            for span in judge.spans(post.caption, own.result, parts)
        ]
        found = [own, *[(await span).assessed for span in spans]]
        judged = partial(judge.caption, cached=all(each.cached for each in found))
        results = [each.result for each in found]
        return parts, judged(post.caption, results, parts, bank=bank.match)

    def _verdict(
        self, post: ParsedPost, parts: Sequence[Judged], caption: Judged | None
    ) -> Verdict:
        judge, holds = self._inference.current.judge, self._guard.holds
        if post.problem:
            return judge.verdict(post.envelope, None, post.problem)
        return judge.combine(post.envelope, parts, caption, unexamined=post.unexamined, holds=holds)

    async def _announce(
        self,
        post: ParsedPost,
        history: History,
        parts: Sequence[Judged],
        caption: Judged | None,
        position: int,
    ) -> History:
        """Harm does not wait for a link: its verdict goes out now, and a later one revises it."""
        if not any(j and j.part.decision in ("review", "block") for j in (*parts, caption)):
            return history
        verdict = self._verdict(post, parts, caption)
        await self._publish_if_new(Decided(verdict, post, parts, caption, position), history)
        return history.model_copy(update={"verdict_id": verdict.verdict_id})

    async def _publish_if_new(self, decided: Decided, history: History | None) -> None:
        if history and (announced := history.verdict_id):
            if decided.verdict.verdict_id == announced:
                return
            revising = decided.verdict.model_copy(update={"revises": announced})
            decided = decided._replace(verdict=revising)
        await self.publisher.publish([decided])


def _inline(post: ParsedPost) -> list[Content]:
    """The parts of a post that has only images, and all of them in its record."""
    images = [part for part in post.parts if isinstance(part, Content)]
    return images if len(images) == len(post.parts) and not post.caption else []


def _stored(image: Content, stored: Mapping[str, Assessed]) -> Examined | None:
    known = stored.get(image.key)
    return Examined(known, image.sha256, image.overlay_text) if known else None


def _with_links(post: ParsedPost, examined: Sequence[Examined]) -> History | None:
    """The history of a post that has links, with what has become of each."""
    pieces = zip(post.parts, examined, strict=False)
    if not (links := {p.name: e.link for p, e in pieces if isinstance(p, Link) and e.link}):
        return None
    return (post.record.history or History.start(post.record)).model_copy(update={"links": links})


def _is_news(post: ParsedPost, examined: Sequence[Examined]) -> bool:
    """Whether a link is failing, with more known of the post than any verdict has said."""
    before = post.record.history
    if before and before.verdict_id:
        known = {link.sha256 for link in (before.links or {}).values()}
        pieces = zip(post.parts, examined, strict=False)
        return any(isinstance(p, Link) and e.sha256 and e.sha256 not in known for p, e in pieces)
    # A link that only stood in line gets one more try first.
    retried = bool(before and before.failures)
    failed = [each.link for each in examined if each.waiting == "failed" and each.link]
    return any(retried or link.code != CROWDED for link in failed)


def _given_up(examined: Examined) -> Examined:
    return (
        Examined(replace(examined.assessed, result=_NOT_RETRIED)) if examined.waiting else examined
    )
