"""What is kept of a judged post, and the verdict that it would get with today's bank."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from hashlib import sha256
from typing import Self

from memetag.models.assessment import Assessment
from memetag.models.bank.entry import Match
from memetag.models.errors import BadPost
from memetag.models.judge import Judge, Judged
from memetag.models.opinion.opinions import Opinion, with_opinions
from memetag.models.opinion.prompt import Answer
from memetag.models.policy import SECOND_OPINION
from memetag.models.post import Envelope
from memetag.models.verdict import Part, Verdict
from memetag.stream.cases.changes import LoggedReplica

_TICK = timedelta(milliseconds=1)  # the least by which two `judged_at` differ


@dataclass(frozen=True, eq=False)
class Finding:
    """A part or a caption. It has its own judge, since thresholds belong to their bundle."""

    sha256: str | None
    overlay_text: str | None
    found: Assessment
    problem: tuple[str, str] | None
    match: Match | None
    opinion: Opinion | None
    judge: Judge

    @classmethod
    def of(cls, judged: Judged) -> Self:
        part, result = judged.part, judged.result
        found = judged.found if isinstance(result, BadPost) else result
        problem = (result.code, result.message) if isinstance(result, BadPost) else None
        opinion = _opinion_in(part)
        return cls(part.sha256, judged.overlay, found, problem, part.match, opinion, judged.judge)

    @property
    def result(self) -> Assessment | BadPost:
        return BadPost(*self.problem) if self.problem else self.found

    def judged(self, current: Judge) -> Judged:
        judge = current
        if self.judge.model != current.model:
            judge = self.judge.model_copy(update={"with_text": current.with_text})
        judged = judge.part(
            self.sha256, self.overlay_text, self.result, cached=True, match=self.match
        )
        (judged,), _ = with_opinions(
            [judged], None, {0: self.opinion} if self.opinion and not self.match else {}
        )
        return judged

    def without_words(self) -> "Finding":
        """It keeps its decision, and nothing that tells what the picture shows."""
        found = Assessment(**self.found.model_dump(include={"scores", "unexamined", "is_meme"}))
        if (opinion := self.opinion) and opinion.answer:
            answer = opinion.answer.model_copy(update={"reason": ""})
            opinion = opinion.model_copy(update={"answer": answer})
        return replace(self, overlay_text=None, found=found, opinion=opinion)


@dataclass(slots=True)
class Standing:
    """The verdict that consumers hold."""

    verdict_id: str
    outcome: str  # the `verdict_id` that a first verdict with these decisions has
    judged_at: datetime
    flagged: bool
    sent: bool = True  # False in the line that goes before a revision: they may hold it, or not


@dataclass(slots=True)
class Kept:
    """A line of the window topic. Add optional fields only: two releases may read it at once."""

    envelope: Envelope
    trace: list[tuple[str, str]]
    parts: Sequence[Finding]
    caption: Finding | None
    unexamined: tuple[str, ...]
    block_held: bool
    found_at: datetime  # when the models' findings had their first verdict
    standing: Standing

    @property
    def findings(self) -> Sequence[Finding]:
        return [*self.parts, self.caption] if self.caption else self.parts

    @property
    def fetched(self) -> int:
        return sum(part.sha256 is not None for part in self.parts)

    def rematched(self, replica: LoggedReplica) -> "Kept":
        """`forget` is no decision: what it deleted keeps its match, and loses its words."""

        def is_forgotten(finding: Finding) -> bool:
            return bool(finding.sha256 and replica.forgot(finding.sha256, self.found_at))

        def rematched(finding: Finding) -> Finding:
            old = finding.match
            if is_forgotten(finding):
                # Only a block of the bare picture is sure to cover it, whatever its words were.
                finding = finding.without_words()
                new = replica.bank.match(finding.sha256, finding.result)
                if new and new.decision == "block":
                    return replace(finding, match=new)
                if old and old.kind == "exact" and not replica.forgot(old.entry, old.decided_at):
                    return replace(finding, match=None)  # such a block has been undone
                return finding
            new = replica.bank.match(finding.sha256, finding.result, finding.overlay_text)
            if old and replica.forgot(old.entry, old.decided_at):
                new = new if new and new.decided_at > old.decided_at else old
            return replace(finding, match=new)

        caption = self.caption and rematched(self.caption)
        if caption and any(map(is_forgotten, self.parts)):  # its evidence may quote a picture
            caption = replace(caption, found=caption.found.model_copy(update={"evidence": {}}))
        return replace(self, parts=[*map(rematched, self.parts)], caption=caption)

    def verdict(self, current: Judge) -> Verdict:
        """As a first verdict. The block-rate guard rules as it did then."""
        return current.combine(
            self.envelope,
            [part.judged(current) for part in self.parts],
            self.caption.judged(current) if self.caption else None,
            unexamined=self.unexamined,
            holds=lambda model_blocks: model_blocks and self.block_held,
        )


def standings_in(lines: Sequence[Kept]) -> list[Standing]:
    """The post's last verdict, and the last for a consumer that drops the ids it has seen.

    They differ if a record was delivered again after its verdict had been revised.
    """
    in_order = sorted((kept.standing for kept in lines), key=lambda each: each.judged_at)
    first_seen: dict[str, Standing] = {}
    for standing in in_order:
        first_seen.setdefault(standing.verdict_id, standing)
    return [in_order[-1], [*first_seen.values()][-1]]


def revision(verdict: Verdict, standings: Sequence[Standing], edited_at: float) -> Verdict | None:
    """None if consumers have that verdict, or if it would outrank an edit of its post.

    It is dated just after the post's last verdict, and never by the clock: another worker may be
    judging an edit with the same id just now. `edited_at` is the time of one that is known.
    Its id is new even if the decision is an earlier one again, so no consumer drops it.
    """
    if not (standing := next((s for s in standings if s.outcome != verdict.verdict_id), None)):
        return None
    judged_at = standings[0].judged_at + _TICK
    on_the_wire = judged_at.replace(microsecond=judged_at.microsecond // 1000 * 1000)
    if (on_the_wire + _TICK).timestamp() > edited_at:
        return None
    identity = f"{verdict.verdict_id}\n{standing.verdict_id}\n{judged_at.timestamp():.3f}"
    return verdict.model_copy(
        update={
            "verdict_id": sha256(identity.encode()).hexdigest()[:32],
            "revises": standing.verdict_id,
            "judged_at": judged_at,
        }
    )


def _opinion_in(part: Part) -> Opinion | None:
    if not (told := part.second_opinion):
        return None
    answer = None
    if told.category and (chance := part.scores[SECOND_OPINION]) is not None:
        answer = Answer(reason=part.explanation or "", category=told.category, chance=chance)
    return Opinion(status=told.status, model=told.model, answer=answer)
