"""The verdict, as every interface returns it."""

import hashlib
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from memetag.models.assessment import Assessment, GateResult, Probability
from memetag.models.bank.entry import Match, caption_hash
from memetag.models.bundles.bundle import Bundle
from memetag.models.errors import BadPost
from memetag.models.policy import Decision, Policy
from memetag.models.post import Content, Envelope, Source, Timestamp
from memetag.models.settings import ModelSettings

FLAGGED: frozenset[Decision] = frozenset({"review", "block", "error"})
BANK_REASONS = {"allow": "bank_allow", "review": "bank_near_match", "block": "bank_block"}
BLOCK_HELD = "block_rate"


class Scores(BaseModel):
    """It has every score of the bundle, and always these two. Null is "not computed"."""

    model_config = ConfigDict(extra="allow", json_schema_serialization_defaults_required=True)
    __pydantic_extra__: dict[str, Probability | None] = Field(init=False)

    harmful: Probability | None = Field(default=None, description="MemeTAG's, for memes.")
    hate_speech: Probability | None = Field(default=None, description="From the words alone.")

    def __getitem__(self, name: str) -> float | None:
        scores: dict[str, float | None] = dict(self)
        return scores[name]


class Evidence(BaseModel):
    score: str = Field(description="The name of a score that is over its threshold.")
    part: int | None = Field(description="The image that it was found in, counted from 0.")
    text: str | None = Field(description="The sentence that scored highest.")


class Error(BaseModel):
    code: str
    message: str


class Verdict(BaseModel):
    """Every field is always there. What was not computed is null, never 0."""

    model_config = ConfigDict(frozen=True, json_schema_serialization_defaults_required=True)

    schema_version: Literal[1] = 1
    id: str
    post_id: str | None
    verdict_id: str = Field(description="Repeats when the same decision is delivered again.")
    decision: Decision
    reasons: list[str]
    risk: Probability | None = Field(
        description="Sort a review queue by it. From 0.5, a score flags."
    )
    is_meme: bool | None
    gate: GateResult | None
    scores: Scores
    evidence: list[Evidence] = Field(default=[], description="Why each score flags, worst first.")
    labels: dict[str, str]
    tags: list[str]
    text: str | None = Field(description="The words in the picture; empty if it has none.")
    language: str | None = Field(default=None, description="The words' BCP 47 tag, if it is clear.")
    overlay_text: str | None = Field(default=None, description="The post's own, in place of OCR.")
    overlay_sha256: str | None = Field(
        default=None, description="Stands for overlay_text in a verdict without the words."
    )
    unexamined: list[str] = Field(description="What was left out of the judgement.")
    match: Match | None = Field(description="The bank's entry that covers it.")
    error: Error | None
    sha256: str | None
    pdq: str | None = Field(description="The PDQ hash, as 64 hexadecimal digits.")
    pdq_quality: int | None = Field(description="Under 50, too plain to match.")
    model: str
    cached: bool = Field(description="Neither OCR nor an encoder ran for this post.")
    posted_at: Timestamp | None
    judged_at: Timestamp
    source: Source | None
    metadata: dict[str, JsonValue]


class Judge(BaseModel):
    """The last step of a post's path. It needs no weights, so it can run in any process."""

    model_config = ConfigDict(frozen=True)

    model: str
    policy: Policy
    with_text: bool = True

    @classmethod
    def of(cls, bundle: Bundle, settings: ModelSettings) -> Self:
        manifest = bundle.manifest
        policy = Policy.of(settings, manifest.thresholds, scaled=manifest.risk == "scaled")
        return cls(model=bundle.name, policy=policy, with_text=settings.verdict_text)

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
        """`holds` is told whether the model blocks, and may turn that into review."""
        decision, reasons = self._decide(result, match)
        if holds(decision == "block" and reasons != [BANK_REASONS["block"]]):
            decision, reasons = "review", [*reasons, BLOCK_HELD]
        sha256, overlay = (content.sha256, content.overlay_text) if content else (None, None)
        found, error = Assessment() if isinstance(result, BadPost) else result, None
        if isinstance(result, BadPost) and decision == "error":
            error = Error(code=result.code, message=result.message)
        ruling = match and match.decision
        # A topic that is deleted and made again gives other posts the same source.
        post = f"{envelope.source}\n{envelope.id}" if envelope.source else envelope.id
        identity = f"{post}\n{sha256}\n{decision}"
        return Verdict(
            id=envelope.id,
            post_id=envelope.post_id,
            verdict_id=hashlib.sha256(identity.encode()).hexdigest()[:32],
            decision=decision,
            reasons=reasons,
            risk=1.0 if ruling == "block" else self.policy.risk(found),
            is_meme=found.is_meme,
            gate=found.gate,
            scores=Scores(**dict.fromkeys(self.policy.review) | found.scores),
            evidence=[
                Evidence(score=n, part=0, text=found.evidence.get(n) if self.with_text else None)
                for n in self.policy.flags(found)
            ],
            labels=found.labels,
            tags=list(found.tags) if self.with_text else [],  # tags often repeat the words
            text=found.text if self.with_text and found is result else None,
            language=found.language,
            overlay_text=overlay if self.with_text else None,
            overlay_sha256=caption_hash(overlay) if overlay and not self.with_text else None,
            # A moderator who cleared the image saw all of it.
            unexamined=[] if ruling == "allow" else list(found.unexamined),
            match=match,
            error=error,
            sha256=sha256,
            pdq=found.pdq.hash if found.pdq else None,
            pdq_quality=found.pdq.quality if found.pdq else None,
            model=self.model,
            cached=cached and found is result,
            posted_at=envelope.posted_at,
            judged_at=datetime.now(UTC),
            source=envelope.source,
            metadata=envelope.metadata,
        )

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
