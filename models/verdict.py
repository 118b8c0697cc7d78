"""The verdict, as every interface returns it."""

import hashlib
from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, PlainSerializer, WithJsonSchema

from memetag.models.assessment import Assessment, GateResult, Probability
from memetag.models.errors import BadPost
from memetag.models.policy import Decision, Policy
from memetag.models.post import Envelope, Source

FLAGGED: frozenset[Decision] = frozenset({"review", "block", "error"})


def _utc_milliseconds(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


Timestamp = Annotated[
    datetime,
    PlainSerializer(_utc_milliseconds, when_used="json"),
    WithJsonSchema({"type": "string", "format": "date-time"}),
]


class Scores(BaseModel):
    harmful: Probability | None = Field(default=None, description="MemeTAG's, for memes.")
    hate_speech: Probability | None = Field(default=None, description="From the words alone.")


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
    risk: Probability | None = Field(description="The chance of harm: sort a review queue by it.")
    is_meme: bool | None
    gate: GateResult | None
    scores: Scores
    labels: dict[str, str]
    tags: list[str]
    text: str | None = Field(description="The words in the picture; empty if there are none.")
    unexamined: list[str] = Field(description="What was left out of the judgement.")
    match: dict[str, JsonValue] | None = None
    error: Error | None
    sha256: str | None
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

    def verdict(
        self,
        envelope: Envelope,
        sha256: str | None,
        result: Assessment | BadPost,
        *,
        cached: bool = False,
    ) -> Verdict:
        decision: Decision
        if isinstance(result, BadPost):
            decision, reasons = "error", [result.code]
            found, error = Assessment(), Error(code=result.code, message=result.message)
        else:
            decision, reasons = self.policy.decide(result)
            found, error = result, None
        identity = f"{envelope.source or envelope.id}\n{sha256}\n{decision}"
        return Verdict(
            id=envelope.id,
            post_id=envelope.post_id,
            verdict_id=hashlib.sha256(identity.encode()).hexdigest()[:32],
            decision=decision,
            reasons=reasons,
            risk=found.risk,
            is_meme=found.is_meme,
            gate=found.gate,
            scores=Scores(**found.scores),
            labels=found.labels,
            tags=list(found.tags),
            text=None if error else found.text,
            unexamined=list(found.unexamined),
            error=error,
            sha256=sha256,
            model=self.model,
            cached=cached and not error,
            posted_at=envelope.posted_at,
            judged_at=datetime.now(UTC),
            source=envelope.source,
            metadata=envelope.metadata,
        )
