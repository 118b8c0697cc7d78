"""How a verdict follows from a post's parts and its caption. Start at `Judge.combine`."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_json

from memetag.models.assessment import Assessment
from memetag.models.bank.entry import Match, caption_hash
from memetag.models.bundles.bundle import Bundle
from memetag.models.captions import Caption
from memetag.models.errors import BadPost
from memetag.models.policy import Decision, Policy
from memetag.models.post import Content, Envelope
from memetag.models.settings import ModelSettings
from memetag.models.verdict import (
    BANK_REASONS,
    BLOCK_HELD,
    FLAGGED,
    Error,
    Evidence,
    Part,
    Scores,
    SecondOpinion,
    Verdict,
)

# So a part that failed never hides a harmful one, and never lets its post be allowed.
_SEVERITY: dict[Decision, int] = {"skip": 0, "allow": 1, "error": 2, "review": 3, "block": 4}
# With these bounds and the parser's, a verdict fits a topic's default limit of 1 MB.
_QUOTED_BYTES = 200_000  # for the words and the moderators' labels in `parts` and `caption`
_MOST_EVIDENCE = 24
_NOTHING = Assessment()
_NO_IMAGE = dict.fromkeys(["sha256", "pdq", "pdq_quality", "picture_embedding"])
_NO_POST = vars(Envelope(id="")) | {"verdict_id": "", "judged_at": datetime.fromtimestamp(0, UTC)}

_Decided = TypeVar("_Decided", Part, Verdict)


@dataclass(frozen=True, eq=False)
class Judged:
    """A part or a caption with its own decision, and what a verdict takes from it if it decides."""

    part: Part
    found: Assessment
    judge: "Judge"  # bundles may change between two parts of a post
    cached: bool
    # With these two, `Judge.part` can be asked again when the bank has changed.
    overlay: str | None
    result: Assessment | BadPost  # `found`, before any second opinion


class Combined(NamedTuple):
    """All of a verdict that is the same for every post with these parts and this caption."""

    verdict: Verdict
    sha256: str | None  # of the worst part, which the verdict may leave out

    def for_post(self, envelope: Envelope, holds: Callable[[bool], bool]) -> Verdict:
        verdict = self.verdict
        if holds(verdict.decision == "block" and verdict.reasons != [BANK_REASONS["block"]]):
            parts, caption = (
                [*map(_held, verdict.parts)],
                verdict.caption and _held(verdict.caption),
            )
            verdict = _held(verdict).model_copy(update={"parts": parts, "caption": caption})
        # A topic that is deleted and made again gives other posts the same source.
        post = f"{envelope.source}\n{envelope.id}" if envelope.source else envelope.id
        identity = f"{post}\n{self.sha256}\n{verdict.decision}"
        entries = [*verdict.parts, verdict.caption] if verdict.caption else verdict.parts
        if len(entries) > 1:
            identity += "".join(f"\n{entry.sha256}\n{entry.decision}" for entry in entries)
        verdict_id = hashlib.sha256(identity.encode()).hexdigest()[:32]
        own = {"verdict_id": verdict_id, "judged_at": datetime.now(UTC)}
        return verdict.model_copy(update=vars(envelope) | own)


class Judge(BaseModel):
    """The last step of a post's path. It needs no weights, so it can run in any process."""

    model_config = ConfigDict(frozen=True)

    model: str
    policy: Policy
    with_text: bool = True
    ordinary: list[dict[str, float]] = Field(default=[], exclude=True)  # the manifest's

    @classmethod
    def of(cls, bundle: Bundle, settings: ModelSettings) -> Self:
        manifest = bundle.manifest
        scaled, asks = manifest.risk == "scaled", bool(settings.second_opinion_url)
        return cls(
            model=bundle.name,
            policy=Policy.of(settings, manifest.thresholds, scaled=scaled, second_opinion=asks),
            with_text=settings.verdict_text,
            ordinary=manifest.ordinary,
        )

    def verdict(
        self,
        envelope: Envelope,
        content: Content | None,
        result: Assessment | BadPost,
        *,
        cached: bool = False,
        match: Match | None = None,
        holds: Callable[[bool], bool] = lambda model_blocks: False,
    ) -> Verdict:
        """For a post that is one image, or one that could not be read."""
        if not content:
            return self.combine(envelope, [], holds=holds, otherwise=result)
        part = self.part(content.sha256, content.overlay_text, result, cached=cached, match=match)
        return self.combine(envelope, [part], holds=holds)

    def part(
        self,
        sha256: str | None,
        overlay: str | None,
        result: Assessment | BadPost,
        *,
        cached: bool = False,
        match: Match | None = None,
    ) -> Judged:
        decision, reasons = self._decide(result, match)
        found, error = _NOTHING if isinstance(result, BadPost) else result, None
        if isinstance(result, BadPost) and decision == "error":
            error = Error(code=result.code, message=result.message)
        ruling = match and match.decision
        part = Part(
            decision=decision,
            reasons=reasons,
            risk=1.0 if ruling == "block" else self.policy.risk(found),
            is_meme=found.is_meme,
            scores=Scores(**dict.fromkeys(self.policy.review) | found.scores),
            text=found.text if self.with_text and found is result else None,
            overlay_text=overlay if self.with_text else None,
            overlay_sha256=caption_hash(overlay) if overlay and not self.with_text else None,
            # A moderator who cleared the image saw all of it.
            unexamined=[] if ruling == "allow" else list(found.unexamined),
            match=match,
            error=error,
            sha256=sha256,
            pdq=found.pdq.hash if found.pdq else None,
            pdq_quality=found.pdq.quality if found.pdq else None,
            picture_embedding=found.embedding,
        )
        return Judged(part, found, self, cached and found is result, overlay, result)

    def spans(
        self, caption: Caption, own: Assessment | BadPost, parts: Sequence[Judged]
    ) -> list[Caption]:
        """The sentences that span the caption and a picture, where neither flags by itself."""
        if isinstance(own, BadPost) or not own.scores or self.policy.flags(own):
            return []
        return [
            span
            for each in parts
            if each.part.sha256 and not each.judge.policy.flags(each.found)
            for span in caption.spans(each.part.sha256, each.found.text)
        ]

    def caption(
        self,
        caption: Caption,
        results: Sequence[Assessment | BadPost],
        parts: Sequence[Judged],
        *,
        cached: bool = False,
        bank: Callable[[str, Assessment | BadPost], Match | None] = lambda *_: None,
    ) -> Judged:
        """`results` are the caption's own and then those of its spans, which count if they flag."""
        result, *spans = results
        for span in spans:
            if isinstance(result, Assessment):
                result = span if isinstance(span, BadPost) else self._with_span(result, span)
        sha256 = caption.sha256_beside(each.part.sha256 for each in parts)
        return self.part(sha256, None, result, cached=cached, match=bank(sha256, result))

    def combine(
        self,
        envelope: Envelope,
        parts: Sequence[Judged],
        caption: Judged | None = None,
        *,
        unexamined: Sequence[str] = (),
        holds: Callable[[bool], bool] = lambda model_blocks: False,
        otherwise: Assessment | BadPost = _NOTHING,
    ) -> Verdict:
        """The worst decides, or `otherwise` if there is nothing. `unexamined` is the whole post's.

        `holds` is told whether the model blocks, and may turn that into review.
        """
        return self.combined(parts, caption, unexamined, otherwise).for_post(envelope, holds)

    def combined(
        self,
        parts: Sequence[Judged],
        caption: Judged | None,
        unexamined: Sequence[str],
        otherwise: Assessment | BadPost = _NOTHING,
    ) -> Combined:
        judged = [*parts, caption] if caption else [*parts] or [self.part(None, None, otherwise)]
        worst_first = sorted(range(len(judged)), key=lambda at: _rank(judged[at]), reverse=True)
        worst = judged[worst_first[0]]
        part, found = worst.part, worst.found
        decision, reasons = part.decision, part.reasons
        if unexamined:
            decision, reasons = self._with_unexamined(decision, reasons, unexamined)
        a_part_decides = decision == part.decision
        entries = [_within(each.part, _QUOTED_BYTES // len(judged)) for each in judged]
        evidence = [
            Evidence(
                score=name,
                part=at if at < len(parts) else None,
                text=judged[at].found.evidence.get(name) if self.with_text else None,
            )
            for at in worst_first
            # A score may flag in a part that a moderator cleared.
            if judged[at].part.decision in FLAGGED or (at == worst_first[0] and part.match)
            for name in judged[at].judge.policy.flags(judged[at].found)
        ]
        if not a_part_decides:  # sent back as feedback, the verdict must not block a harmless image
            part = part.model_copy(update=_NO_IMAGE)
        verdict = Verdict(
            **_NO_POST,
            decision=decision,
            reasons=reasons,
            risk=part.risk,
            is_meme=part.is_meme,
            gate=found.gate,
            scores=part.scores,
            evidence=evidence[:_MOST_EVIDENCE],
            second_opinion=part.second_opinion or _unanswered(entries),
            explanation=part.explanation,
            labels=found.labels,
            tags=list(found.tags) if self.with_text else [],  # tags often repeat the words
            text=part.text,
            language=found.language,
            overlay_text=part.overlay_text,
            overlay_sha256=part.overlay_sha256,
            unexamined=[*part.unexamined, *unexamined],
            match=part.match,
            error=part.error if decision == "error" else None,
            sha256=part.sha256,
            pdq=part.pdq,
            pdq_quality=part.pdq_quality,
            picture_embedding=part.picture_embedding,
            part=worst_first[0] if a_part_decides and worst_first[0] < len(parts) else None,
            parts=entries[: len(parts)],
            caption=entries[-1] if caption else None,
            model=worst.judge.model,
            cached=all(each.cached for each in judged),
        )
        return Combined(verdict, worst.part.sha256)

    def _with_span(self, own: Assessment, span: Assessment) -> Assessment:
        names = [n for n in self.policy.flags(span) if span.scores[n] > own.scores.get(n, 0)]
        if not names:
            return own
        scores = own.scores | {name: span.scores[name] for name in names}
        evidence = own.evidence | {name: span.evidence.get(name, span.text) for name in names}
        labels = own.labels | span.labels
        return own.model_copy(update={"scores": scores, "evidence": evidence, "labels": labels})

    def _with_unexamined(
        self, decision: Decision, reasons: list[str], causes: Sequence[str]
    ) -> tuple[Decision, list[str]]:
        routed, why = self.policy.decide(Assessment(unexamined=tuple(causes)))
        return (routed, why) if _SEVERITY[routed] > _SEVERITY[decision] else (decision, reasons)

    def _decide(
        self, result: Assessment | BadPost, match: Match | None
    ) -> tuple[Decision, list[str]]:
        if match and match.decision != "review":
            return match.decision, [BANK_REASONS[match.decision]]
        if isinstance(result, BadPost):
            return "error", [result.code]
        decision, reasons = self.policy.decide(result)
        if not match:
            return decision, reasons
        if decision in FLAGGED:
            return decision, [*reasons, BANK_REASONS["review"]]
        return "review", [BANK_REASONS["review"]]


def _rank(judged: Judged) -> tuple[int, float, bool]:
    """Of equals, a moderator's decision is worse than the model's, and then the first is."""
    part = judged.part
    return _SEVERITY[part.decision], part.risk or 0, part.match is not None


def _unanswered(parts: Sequence[Part]) -> SecondOpinion | None:
    """So that a verdict says so, whichever of its parts went without the opinion it wanted."""
    for part in parts:
        if part.second_opinion and part.second_opinion.status != "answered":
            return part.second_opinion
    return None


def _held(it: _Decided) -> _Decided:
    if it.decision != "block":
        return it
    return it.model_copy(update={"decision": "review", "reasons": [*it.reasons, BLOCK_HELD]})


def _within(part: Part, share: int) -> Part:
    """Words that do not fit are left out whole: sent back in part, they would be another meme."""
    if len(to_json((part.text, part.overlay_text, part.match))) <= share:
        return part
    match = part.match and part.match.model_copy(update={"labels": {}})
    overlay = caption_hash(part.overlay_text) if part.overlay_text else part.overlay_sha256
    return part.model_copy(
        update={"text": None, "overlay_text": None, "overlay_sha256": overlay, "match": match}
    )
