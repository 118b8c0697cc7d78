"""Gives earlier posts the verdict that today's bank would. Start at `Reviser._round`.

One worker of the group does this at a time. Its state is all in the window topic, so the next one
goes on where it stopped. A post's row tells how far the bank had been read when it was matched.
So it makes no difference whether a post or a decision that it missed arrives here first.
"""

import asyncio
import logging
import sqlite3
import time
from array import array
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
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
from memetag.stream.cases.findings import Kept, Standing, revision
from memetag.stream.cases.index import Columns, Latest, Probe, Rows, by_post, places_of
from memetag.stream.cases.window import Checkpoint, Hold, Line, Window, messages
from memetag.stream.kafka.group import GroupConsumer
from memetag.stream.kafka.outbox import Outbox
from memetag.stream.settings import WorkerSettings

_PAUSE_SECONDS = 0.5  # between rounds
_DISK_SECONDS = 30  # between tries, since each reads the window again
_TURN_SECONDS = 0.01  # for which posts may have to wait
_POSTS_IN_HAND = 256
_NEVER = 2**62  # a position
_HELD = (
    "The decision on %s would revise %d posts, which is over --max-revisions. If it is right, "
    "run `memetag revisions release %s`"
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
                    leading = None

    async def _lead(self) -> NoReturn:
        while True:
            log.info("This worker revises earlier posts. Reading %s", self._settings.window)
            try:
                async with Window(self._settings, self._replica.topic_id).opened() as window:
                    while True:
                        await self._round(window)
                        metrics.WINDOW_IMAGES.set(len(window.index))
                        metrics.REVISIONS_HELD.set(sum(h.posts for h in window.held.values()))
                        await asyncio.sleep(_PAUSE_SECONDS)
            except* errors.KafkaError as failed:
                if failed.subgroup(errors.TopicAuthorizationFailedError):
                    raise
                log.warning("Revisions wait for Kafka: %r", failed.exceptions[0])
            except* sqlite3.OperationalError as failed:
                log.error("Revisions wait for the temporary directory: %s", failed.exceptions[0])
                await asyncio.sleep(_DISK_SECONDS)
            finally:
                metrics.WINDOW_IMAGES.set(0)
                metrics.REVISIONS_HELD.set(0)
            await asyncio.sleep(1)

    async def _round(self, window: Window) -> None:
        await window.catch_up()
        while self._replica.position < window.position:  # noqa: ASYNC110
            await asyncio.sleep(0.05)  # or we would undo what a later decision did
        done, position, released = window.checkpoint, self._replica.position, window.released
        if (done.offset, done.position) == (window.end, position):
            return
        changes = list(self._replica.changes.items())
        # A hold is lifted by an operator, and counted again after any decision on its image.
        decided = {subject(key) for key, at in changes if at > done.position}
        reopened = released | {key for key in window.held if subject(key) in decided}
        held = {key: hold for key, hold in window.held.items() if key not in reopened}

        posts = await self._candidates(window, changes, reopened)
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
        self, window: Window, changes: Sequence[tuple[str, int]], reopened: set[str]
    ) -> NDArray[np.uint64]:
        """The posts that are near a change which they have missed. `changes` are in order."""
        done, listed_from = window.checkpoint, self._replica.changes_from
        probe = cache(lambda key: Probe.of(subject(key), self._replica.bank.get(key)))
        everything = reopened or (changes and changes[-1][1] > done.position)
        found = [np.empty(0, np.uint64)]
        async for rows in self._blocks(window, 0 if everything else done.offset):
            new = rows["offset"] >= done.offset
            seen = np.where(new, rows["position"], np.maximum(rows["position"], done.position))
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
        latest = Latest(places["id"])
        async for rows in self._blocks(window):
            latest.read(rows)
        for some in by_post(places, _POSTS_IN_HAND):
            updates, newest = [], latest.among(some)
            for post, lines in (await window.load(some)).items():
                if update := self._update(post, lines, is_latest=post in newest):
                    updates.append(update)
                await self._take_turns()
            yield updates

    def _update(self, post: int, lines: Sequence[Kept], *, is_latest: bool) -> _Update | None:
        # These differ if a link came, or a replay, while the verdict before it was being revised.
        fullest = max(reversed(lines), key=lambda kept: kept.found_at)
        last = max(reversed(lines), key=lambda kept: kept.standing.judged_at)
        kept = replace(fullest.rematched(self._replica), standing=last.standing)
        pairs = zip(last.findings, kept.findings, strict=False)
        causes = frozenset(filter(None, (self._cause(a.match, b.match) for a, b in pairs)))
        if not causes and last.found_at == fullest.found_at:
            return None
        first, verdict = kept.verdict(self._judge()), None
        if first.verdict_id != last.standing.outcome:
            verdict = revision(first, last.standing, is_latest=is_latest)
            flagged = verdict.decision in FLAGGED
            kept.standing = Standing(
                verdict.verdict_id, first.verdict_id, verdict.judged_at, flagged
            )
        line = Line(kept, self._replica.position)
        return _Update(post, line, verdict, last.standing.flagged, causes)

    def _cause(self, old: Match | None, new: Match | None) -> str | None:
        """The entry whose decision turned one match into the other."""
        if not (old and new):
            return match.entry if (match := old or new) else None
        if (old.entry, old.decision) == (new.entry, new.decision):
            return None
        now = self._replica.standing(old.entry)
        return old.entry if now and now.decided_at > new.decided_at else new.entry

    async def _publish(self, updates: Sequence[_Update]) -> None:
        """The verdicts go first. After a crash they then go again, with the same ids."""
        revised = [(each.verdict, each) for each in updates if each.verdict]
        verdicts = await self._cases.assign([(v, each.line.kept) for v, each in revised])
        await self._outbox.revise(
            [
                (verdict, [(n, v.encode()) for n, v in each.line.kept.trace], each.was_flagged)
                for verdict, (_, each) in zip(verdicts, revised, strict=True)
            ]
        )
        lines = (each.line for each in updates)
        await self._outbox.window(list(messages(lines, self._replica.topic_id)))

    async def _blocks(self, window: Window, from_offset: int = 0) -> AsyncIterator[Rows]:
        for rows in window.index.blocks(from_offset):
            yield rows
            await self._take_turns()

    async def _take_turns(self) -> None:
        if time.monotonic() > self._turn_began + _TURN_SECONDS:
            await asyncio.sleep(0)
            self._turn_began = time.monotonic()


def _is_due(causes: frozenset[str], held: Mapping[str, Hold]) -> bool:
    return not (causes and causes <= held.keys())
