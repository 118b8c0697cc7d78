"""Gives earlier posts the verdict that today's bank would. Start at `Reviser._round`.

One worker of the group does this at a time. Its state is all in the window topic, so the next one
goes on where it stopped. A post's row tells how far the bank had been read when it was matched.
So it makes no difference whether a post or a decision that it missed arrives here first.
"""

import asyncio
import logging
import math
import sqlite3
import time
from array import array
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import takewhile
from typing import NamedTuple, NoReturn

import numpy as np
from aiokafka import TopicPartition, errors
from numpy.typing import NDArray

from memetag.models.bank.entry import Match
from memetag.models.judge import Judge
from memetag.models.verdict import FLAGGED, Verdict
from memetag.stream import metrics
from memetag.stream.bank.replica import subject
from memetag.stream.cases.cases import Cases
from memetag.stream.cases.changes import LoggedReplica
from memetag.stream.cases.findings import Kept, Standing, revision, standings_in
from memetag.stream.cases.index import (
    Columns,
    Latest,
    Probe,
    Rows,
    by_post,
    namesakes_of,
    places_of,
)
from memetag.stream.cases.window import Checkpoint, Hold, Line, Window, messages
from memetag.stream.kafka.group import GroupConsumer
from memetag.stream.kafka.outbox import Outbox
from memetag.stream.settings import WorkerSettings

_PAUSE_SECONDS = 0.5  # between rounds
_DISK_SECONDS = 30  # at most between tries, since each reads the window again
_TURN_SECONDS = 0.01  # for which posts may have to wait
_POSTS_IN_HAND = 256
_NEVER = 2**62  # a position
_HELD = (
    "The decision on %s would revise %d posts, which is over --max-revisions. If it is right, "
    "run `memetag revisions release %s`"
)
_LOST = (
    "%s ends at offset %d, but a worker had read it to %d, so Kafka has lost decisions. Revisions "
    "go on. Send the latest decisions again"
)

log = logging.getLogger(__name__)


class _Update(NamedTuple):
    """A post whose matches have changed. It has a `verdict` if a decision has too."""

    post: int
    line: Line
    verdict: Verdict | None
    was_flagged: bool
    causes: frozenset[str]  # the entries whose decisions did it


class Reviser:
    def __init__(
        self,
        settings: WorkerSettings,
        replica: LoggedReplica,
        cases: Cases,
        outbox: Outbox,
        judge: Callable[[], Judge],
    ) -> None:
        self._settings, self._replica, self._cases = settings, replica, cases
        self._outbox, self._judge = outbox, judge
        self._turn_began = 0.0
        self._up_to_date_at = math.inf  # on a worker that does not lead
        metrics.REVISIONS_DELAY.set_function(self._delay)

    async def run(self, member: GroupConsumer) -> NoReturn:
        """`member` has subscribed to the window topic, only to learn whose turn it is."""
        partition, leading = TopicPartition(self._settings.window, 0), None
        async with asyncio.TaskGroup() as tasks:
            while True:
                member.pause(*member.assignment())
                await member.getmany(timeout_ms=500, max_records=1)
                if partition in member.assignment():
                    leading = leading or tasks.create_task(self._lead())
                elif leading:
                    leading.cancel()
                    await asyncio.wait([leading])  # or it would clear the next turn's gauges
                    leading = None

    async def _lead(self) -> NoReturn:
        self._up_to_date_at = time.monotonic()
        try:
            while True:
                await self._until_a_fault()
                await asyncio.sleep(1)
        finally:
            self._up_to_date_at = math.inf
            for gauge in (
                metrics.WINDOW_IMAGES,
                metrics.WINDOW_DISK_FAILED,
                metrics.REVISIONS_HELD,
            ):
                gauge.set(0)

    async def _until_a_fault(self) -> None:
        log.info("This worker revises earlier posts. Reading %s", self._settings.window)
        try:
            async with Window(self._settings, self._replica.topic_id).opened() as window:
                while True:
                    await self._round(window)
                    self._up_to_date_at = time.monotonic()
                    metrics.WINDOW_IMAGES.set(len(window.index))
                    metrics.WINDOW_DISK_FAILED.set(0)
                    metrics.REVISIONS_HELD.set(sum(h.posts for h in window.held.values()))
                    await asyncio.sleep(_PAUSE_SECONDS)
        except* errors.KafkaError as failed:
            if failed.subgroup(errors.TopicAuthorizationFailedError):
                raise
            log.warning("Revisions wait for Kafka: %r", failed.exceptions[0])
        except* sqlite3.OperationalError as failed:
            log.error("Revisions wait for the temporary directory: %s", failed.exceptions[0])
            metrics.WINDOW_DISK_FAILED.set(1)
            await asyncio.sleep(min(self._delay(), _DISK_SECONDS))

    def _delay(self) -> float:
        return max(0.0, time.monotonic() - self._up_to_date_at)

    async def _round(self, window: Window) -> None:
        await window.catch_up()
        done, released = window.checkpoint, window.released
        if (done.offset, done.position) == (window.end, self._replica.position):
            return
        await self._replica.reach(needed := window.position)  # or we would undo a later decision
        if (position := self._replica.position) < needed:
            log.error(_LOST, self._settings.bank_topic, position, needed, extra={"seldom": True})
        changes, listed_from = self._replica.changes()
        # A hold is lifted by an operator, and counted again after any decision on its image.
        decided = {subject(key) for key, at in changes if at > done.position}
        reopened = released | {key for key in window.held if subject(key) in decided}
        held = {key: hold for key, hold in window.held.items() if key not in reopened}

        posts = await self._candidates(window, position, changes, listed_from, reopened)
        if posts.size:
            by_cause, counts = await self._count(window, posts)
            for key, count in counts.items():
                if count > self._settings.max_revisions and key not in released | held.keys():
                    held[key] = Hold(posts=count, since=time.time())
                    log.error(_HELD, key, count, key)
            due = [np.array(each) for causes, each in by_cause.items() if _is_due(causes, held)]
            if due:
                async for updates in self._updates(window, np.concatenate(due)):
                    await self._publish(updates)

        window.checkpoint = Checkpoint(offset=window.end, position=position, held=held)
        if posts.size or (position, held) != (done.position, done.held):
            await self._outbox.window([window.checkpoint.message(self._replica.topic_id)])

    async def _candidates(
        self,
        window: Window,
        position: int,
        changes: Sequence[tuple[str, int]],
        listed_from: int,
        reopened: set[str],
    ) -> NDArray[np.uint64]:
        """The posts that are near a change which they have missed. `changes` are in order."""
        done = window.checkpoint
        probe = cache(lambda key: Probe.of(subject(key), self._replica.bank.get(key)))
        everything = reopened or done.position != position
        found = [np.empty(0, np.uint64)]
        async for rows in self._blocks(window, 0 if everything else done.offset):
            new = rows["offset"] >= done.offset
            seen = np.where(new, rows["position"], done.position)
            seen[seen > position] = 0  # Kafka has lost that part of the bank, so trust none of it
            chosen = (new & rows["again"]) | (seen < listed_from)
            least = int(seen[~chosen].min(initial=_NEVER))
            missed = [*takewhile(lambda change: change[1] > least, reversed(changes))]  # noqa: B023
            if missed := [*missed, *((key, _NEVER) for key in reopened)]:
                columns = Columns(rows)
                for key, at in missed:
                    chosen |= (seen < at) & columns.near(probe(key))
                    await self._take_turns()
            found.append(rows["post"][chosen & (rows["found_at"] >= window.start)])
        return np.concatenate(found)

    async def _count(
        self, window: Window, posts: NDArray[np.uint64]
    ) -> tuple[dict[frozenset[str], "array[int]"], Counter[str]]:
        """Those that change, by their causes, and how many verdicts each entry would revise."""
        by_cause: defaultdict[frozenset[str], array[int]] = defaultdict(lambda: array("Q"))
        counts = Counter[str]()
        async for updates in self._updates(window, posts):
            for update in updates:
                by_cause[update.causes].append(update.post)
                counts.update(update.causes if update.verdict else ())
        return by_cause, counts

    async def _updates(
        self, window: Window, posts: NDArray[np.uint64]
    ) -> AsyncIterator[list[_Update]]:
        """A few posts at a time, so that memory does not follow their number."""
        posts = np.unique(posts)
        places = np.concatenate([places_of(rows, posts) async for rows in self._blocks(window)])
        ids = np.unique(places["id"])
        latest = Latest(np.concatenate([namesakes_of(r, ids) async for r in self._blocks(window)]))
        for some in by_post(places, _POSTS_IN_HAND):
            updates, edits = [], latest.edits(some)
            for post, lines in (await window.load(some)).items():
                if update := self._update(post, lines, edits.get(post, math.inf)):
                    updates.append(update)
                await self._take_turns()
            yield updates

    def _update(self, post: int, lines: Sequence[Kept], edited_at: float) -> _Update | None:
        # These differ if a link came, or a replay, while the verdict before it was being revised.
        # A record that is delivered again may lack a link that its first retry had.
        fullest = max(reversed(lines), key=lambda kept: (kept.fetched, kept.found_at))
        last = max(reversed(lines), key=lambda kept: kept.standing.judged_at)
        kept = replace(fullest.rematched(self._replica), standing=last.standing)
        pairs = zip(last.findings, kept.findings, strict=False)
        causes = frozenset(filter(None, (self._cause(a.match, b.match) for a, b in pairs)))
        standings = standings_in(lines)
        settled = last.standing.sent and len({each.outcome for each in standings}) == 1
        if settled and not causes and last.found_at == fullest.found_at:
            return None
        first = kept.verdict(self._judge())
        if not last.standing.sent and last.standing.outcome == first.verdict_id:
            # It goes again, with the same id.
            before = [k for k in lines if k.standing.verdict_id != last.standing.verdict_id]
            standings = standings_in(before or lines)
        if verdict := revision(first, standings, edited_at):
            flagged = verdict.decision in FLAGGED
            kept.standing = Standing(
                verdict.verdict_id, first.verdict_id, verdict.judged_at, flagged
            )
        line = Line(kept, self._replica.position)
        return _Update(post, line, verdict, any(s.flagged for s in standings), causes)

    def _cause(self, old: Match | None, new: Match | None) -> str | None:
        """The entry whose decision turned one match into the other."""
        if not (old and new):
            return match.entry if (match := old or new) else None
        if (old.entry, old.decision) == (new.entry, new.decision):
            return None
        now = self._replica.standing(old.entry)
        return old.entry if now and now.decided_at > new.decided_at else new.entry

    async def _publish(self, updates: Sequence[_Update]) -> None:
        """A line goes before each verdict and after it, so a crash leaves none unaccounted for."""
        revised = [(each.verdict, each) for each in updates if each.verdict]
        await self._write(_unsent(each) for _, each in revised)
        verdicts = await self._cases.assign([(v, each.line.kept) for v, each in revised])
        await self._outbox.revise(
            [
                (verdict, [(n, v.encode()) for n, v in each.line.kept.trace], each.was_flagged)
                for verdict, (_, each) in zip(verdicts, revised, strict=True)
            ]
        )
        await self._write(each.line for each in updates)

    async def _write(self, lines: Iterable[Line]) -> None:
        await self._outbox.window(list(messages(lines, self._replica.topic_id)))

    async def _blocks(self, window: Window, from_offset: int = 0) -> AsyncIterator[Rows]:
        for rows in window.index.blocks(from_offset):
            yield rows
            await self._take_turns()

    async def _take_turns(self) -> None:
        if time.monotonic() > self._turn_began + _TURN_SECONDS:
            await asyncio.sleep(0)
            self._turn_began = time.monotonic()


def _unsent(update: _Update) -> Line:
    kept = update.line.kept
    flagged = kept.standing.flagged or update.was_flagged
    standing = replace(kept.standing, flagged=flagged, sent=False)
    return update.line._replace(kept=replace(kept, standing=standing))


def _is_due(causes: frozenset[str], held: Mapping[str, Hold]) -> bool:
    return not (causes and causes <= held.keys())
