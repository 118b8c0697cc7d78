"""A moderator's decision, as a platform sends it."""

import hashlib
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from memetag.models.assessment import Embedding
from memetag.models.bank.entry import MIN_QUALITY, Entry, Hex256, Removal, entry_key, in_utc
from memetag.models.bank.history import Action
from memetag.models.errors import BadPost, first_problem
from memetag.models.post import MAX_TEXT_CHARS, content_key, from_base64, visible

_CLOCK_SKEW = timedelta(minutes=1)
_LONGEST_REASON = 1000

_AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
# A platform may have a `reason` of its own in any form, which must not cost it the decision.
_AnyReason = BeforeValidator(lambda value: str(value)[:_LONGEST_REASON])
_Name = Annotated[str, Field(max_length=256)]
_Text = Annotated[str, Field(max_length=2 * MAX_TEXT_CHARS)]


class Feedback(BaseModel):
    """A moderator's decision on one image. Unknown fields are ignored; null means absent."""

    model_config = ConfigDict(
        frozen=True,
        coerce_numbers_to_str=True,
        json_schema_extra={"anyOf": [{"required": ["sha256"]}, {"required": ["image_base64"]}]},
    )

    sha256: Annotated[Hex256 | None, _AnyCase] = Field(
        default=None, description="Of the image's bytes, as in its verdict."
    )
    image_base64: str | None = Field(default=None, repr=False, description="The image itself.")
    decision: Annotated[Action, _AnyCase] = Field(
        description="withdraw takes back the decision that stands, and leaves it to the models."
    )
    labels: dict[_Name, _Name] = Field(
        default_factory=dict,
        max_length=32,
        description="A class for each task, such as target. Ignored beside a verdict_id.",
    )
    moderator: _Name | None = Field(default=None, description="Who decided.")
    reason: Annotated[str, _AnyReason] | None = Field(
        default=None, repr=False, description="Why. The history keeps its first 1,000 characters."
    )
    decided_at: Annotated[datetime, AfterValidator(in_utc)] | None = Field(
        default=None, description="With no zone, UTC. By default, the record's own time."
    )
    pdq: Annotated[Hex256 | None, _AnyCase] = Field(default=None, description="From the verdict.")
    pdq_quality: int | None = Field(default=None, ge=0, le=100, description="From the verdict.")
    text: _Text | None = Field(default=None, repr=False, description="From the verdict.")
    picture_embedding: Embedding | None = Field(
        default=None, repr=False, description="From the verdict."
    )
    overlay_text: Annotated[_Text | None, AfterValidator(visible)] = Field(
        default=None,
        repr=False,
        description="The post's own, if it had one. The decision then covers no other caption.",
    )
    overlay_sha256: Annotated[Hex256 | None, _AnyCase] = Field(
        default=None, description="From the verdict. It stands for an absent overlay_text."
    )

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Raises BadPost."""
        try:
            return cls.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            problem = first_problem(error)[:300].rstrip(".")
            raise BadPost("invalid_feedback", f"{problem}.") from None

    @model_validator(mode="before")
    @classmethod
    def _as_meant(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        # An empty text is a fact: the picture has no words.
        given = {k: v for k, v in fields.items() if v is not None and (v != "" or k == "text")}
        if "verdict_id" in given:
            given.pop("labels", None)  # the model's guesses, which it must not be taught
        return given

    @model_validator(mode="after")
    def _names_one_image(self) -> Self:
        try:
            image = self.image
        except BadPost as error:
            raise ValueError(error.message) from None
        if not image and not self.sha256:
            raise ValueError("the record has neither sha256 nor image_base64")
        if self.sha256 not in (None, self.key):
            raise ValueError("sha256 is not that of image_base64")
        return self

    @cached_property
    def image(self) -> bytes | None:
        return from_base64(self.image_base64) if self.image_base64 else None

    @cached_property
    def key(self) -> str:
        """The image's sha256, whether it was given or the image was."""
        return hashlib.sha256(self.image).hexdigest() if self.image else self.sha256 or ""

    @property
    def content_key(self) -> str:
        """The `Content.key` of the post that was decided on, for which no image is needed."""
        return content_key(self.key, self.overlay_text)

    def dated(self, sent: datetime | None) -> datetime:
        """When it was decided, given its record's timestamp. Raises BadPost.

        It is never the time of reading, or a record that came again would outrank what followed it.
        """
        latest = datetime.now(UTC) + _CLOCK_SKEW
        if not (times := [time for time in (self.decided_at, sent) if time and time < latest]):
            raise BadPost(
                "invalid_feedback",
                "Neither decided_at nor the record's timestamp is a time that has passed: check "
                "the producer's clock.",
            )
        return min(times)

    def entry(self, received: datetime) -> Entry | Removal:
        """What the bank is to hold under the decision's key."""
        # A clock that runs ahead must not make a decision that nobody can overrule.
        decided_at = min(self.decided_at or received, received)
        if self.decision == "withdraw":
            hashed = self.overlay_sha256 and not self.overlay_text
            key = f"{self.key}-{self.overlay_sha256}" if hashed else None
            return Removal(
                removed=key or entry_key(self.key, self.overlay_text), decided_at=decided_at
            )
        quality = self.pdq_quality
        matchable = self.decision == "block" and (quality is None or quality >= MIN_QUALITY)
        captioned = self.overlay_text or self.overlay_sha256
        return Entry(
            version=2 if captioned else 1,
            sha256=self.key,
            decision=self.decision,
            decided_at=decided_at,
            moderator=self.moderator,
            labels=self.labels,
            pdq=self.pdq if matchable else None,
            embedding=self.picture_embedding if self.decision == "block" else None,
            text=None if captioned else self.text,
            overlay_text=self.overlay_text,
            overlay_sha256=None if self.overlay_text else self.overlay_sha256,
        )
