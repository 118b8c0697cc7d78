"""The last steps of a post: its case, its verdict, and what is kept in case it must be revised."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from memetag.models.judge import Judged
from memetag.models.verdict import BLOCK_HELD, FLAGGED, Verdict
from memetag.stream.cases.cases import Cases
from memetag.stream.cases.changes import LoggedReplica
from memetag.stream.cases.findings import Finding, Kept, Standing
from memetag.stream.cases.remembered import remembered
from memetag.stream.cases.window import Line, messages
from memetag.stream.kafka.outbox import Outbox
from memetag.stream.wire.parser import ParsedPost

_finding = remembered(Finding.of)


class Decided(NamedTuple):
    verdict: Verdict
    post: ParsedPost
    parts: Sequence[Judged]
    caption: Judged | None
    position: int  # the bank's, from before the post was matched


class Publisher:
    def __init__(self, outbox: Outbox, cases: Cases, replica: LoggedReplica, *, keep: bool) -> None:
        self._outbox, self._cases, self._replica, self._keep = outbox, cases, replica, keep

    async def publish(self, decided: Sequence[Decided]) -> None:
        kept = [_kept(each) for each in decided]
        pairs = zip(decided, kept, strict=True)
        verdicts = await self._cases.assign([(each.verdict, found) for each, found in pairs])
        records = [each.post.record for each in decided]
        lines = [
            Line(found, each.position, _had_a_verdict(each))
            for each, found in zip(decided, kept, strict=True)
            if self._keep and found.findings
        ]
        await asyncio.gather(
            self._outbox.publish(list(zip(verdicts, records, strict=True))),
            self._outbox.window(list(messages(lines, self._replica.topic_id))),
        )


def _kept(decided: Decided) -> Kept:
    verdict, post, parts, caption, _ = decided
    own, at = verdict.verdict_id, verdict.judged_at
    return Kept(
        envelope=post.envelope,
        trace=[(name, value.decode()) for name, value in post.record.trace if value],
        parts=[_finding(part) for part in parts],
        caption=Finding.of(caption) if caption else None,
        unexamined=post.unexamined,
        block_held=BLOCK_HELD in verdict.reasons,
        found_at=at,
        standing=Standing(own, own, at, verdict.decision in FLAGGED),
    )


def _had_a_verdict(decided: Decided) -> bool:
    """While a link was failing, or before an operator replayed it."""
    history = decided.post.record.history
    return bool(history and (history.verdict_id or not history.failures))
