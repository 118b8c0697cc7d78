"""The verdict, as every interface returns it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from memetag.models.assessment import GateResult, Probability
from memetag.models.bank.entry import Match
from memetag.models.policy import Decision
from memetag.models.post import Source, Timestamp

FLAGGED: frozenset[Decision] = frozenset({"review", "block", "error"})
BLOCK_HELD = "block_rate"
BANK_REASONS = {"allow": "bank_allow", "review": "bank_near_match", "block": "bank_block"}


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
    part: int | None = Field(description="Its place in `parts`, or null for the caption.")
    text: str | None = Field(description="The sentence that scored highest.")


Category = Literal["none", "hate", "violence", "harassment", "other"]
OpinionStatus = Literal[
    "answered",
    "timeout",
    "unavailable",
    "rate_limited",
    "refused",
    "invalid",
    "over_cap",
    "busy",
    "interrupted",
    "no_picture",
]


class SecondOpinion(BaseModel):
    status: OpinionStatus = Field(description="Unless it is answered, the first verdict stands.")
    category: Category | None
    model: str


class Error(BaseModel):
    code: str
    message: str


class Part(BaseModel):
    """What was found in one image, one clip or the caption. The fields are as in a verdict."""

    model_config = ConfigDict(frozen=True)

    decision: Decision
    reasons: list[str]
    risk: Probability | None
    is_meme: bool | None
    scores: Scores
    text: str | None
    overlay_text: str | None
    overlay_sha256: str | None
    unexamined: list[str]
    match: Match | None
    error: Error | None
    sha256: str | None
    pdq: str | None
    pdq_quality: int | None
    picture_embedding: str | None = None
    second_opinion: SecondOpinion | None = None
    explanation: str | None = None


class Verdict(BaseModel):
    """Every field is always there. What was not computed is null, never 0.

    The findings are those of the post's worst part, or of its caption if that is worse.
    """

    model_config = ConfigDict(frozen=True, json_schema_serialization_defaults_required=True)

    schema_version: Literal[1] = 1
    id: str
    post_id: str | None
    verdict_id: str = Field(description="Repeats when the same decision is delivered again.")
    revises: str | None = Field(default=None, description="The verdict_id that this replaces.")
    case_id: str | None = Field(
        default=None, description="On a worker's flagged verdict: the same for copies of one meme."
    )
    decision: Decision
    reasons: list[str]
    risk: Probability | None = Field(
        description="Sort a review queue by it. From 0.5, a score flags."
    )
    is_meme: bool | None
    gate: GateResult | None
    scores: Scores
    evidence: list[Evidence] = Field(
        default_factory=list, description="Why each score flags, worst first."
    )
    second_opinion: SecondOpinion | None = Field(default=None, description="If one was sought.")
    explanation: str | None = Field(default=None, description="Its reason, in one sentence.")
    labels: dict[str, str]
    tags: list[str]
    text: str | None = Field(description="The words in the picture, or else the caption.")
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
    picture_embedding: str | None = Field(
        default=None, description="Opaque. In feedback, it lets a block cover edited copies."
    )
    part: int | None = Field(default=None, description="The part that decided, if one did.")
    parts: list[Part] = Field(default_factory=list, description="Each image or clip, in order.")
    caption: Part | None = Field(default=None, description="What was found in the caption.")
    model: str
    cached: bool = Field(description="Neither OCR nor an encoder ran for this post.")
    posted_at: Timestamp | None
    judged_at: Timestamp
    source: Source | None
    metadata: dict[str, JsonValue]

    @property
    def failure(self) -> Error | None:
        """Why some of the post was not judged, even if another part decided."""
        for each in (self, *self.parts, self.caption):
            if each and each.error:
                return each.error
        return None
