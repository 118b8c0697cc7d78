"""A moderator's decision as the bank stores it and a verdict names it, and which of two stands."""

import re
from datetime import UTC, datetime
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    Field,
    ValidationError,
    model_validator,
)

from memetag.models.assessment import Embedding, Pdq
from memetag.models.bank.packing import is_current
from memetag.models.errors import DataError, first_problem
from memetag.models.post import Timestamp, content_key

Ruling = Literal["allow", "block"]
MatchKind = Literal["exact", "copy", "near"]
MatchDecision = Literal["allow", "review", "block"]
Rank = tuple[datetime, int, int, bytes]
Hex256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]

# Meta's bounds. A looser distance or a plainer picture starts to match unrelated images.
MAX_DISTANCE, MIN_QUALITY = 31, 50
PDQ_KEY = "pdq:"
KEY = re.compile(PDQ_KEY + "[0-9a-f]{64}|[0-9a-f]{64}(?:-[0-9a-f]{64})?")

_FIRST, _LAST = datetime(1970, 1, 1, tzinfo=UTC), datetime(9000, 1, 1, tzinfo=UTC)


def in_utc(moment: datetime) -> datetime:
    """A decision's time. Near the calendar's ends, changing its zone would overflow."""
    aware = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    if not _FIRST <= aware <= _LAST:
        raise ValueError("the year is out of range")
    return aware.astimezone(UTC)


DecidedAt = Annotated[AwareDatetime, AfterValidator(in_utc)]


def matchable(pdq: Pdq | None) -> str | None:
    return pdq.hash if pdq and pdq.quality >= MIN_QUALITY else None


def entry_key(sha256: str, overlay_text: str | None) -> str:
    """The name of a decision on an image, or on the image with these words in any spacing."""
    return content_key(sha256, " ".join(overlay_text.split()) if overlay_text else None)


def caption_hash(overlay_text: str) -> str:
    """What names these words in an entry's key, without quoting them."""
    return entry_key("", overlay_text).removeprefix("-")


def image_of(key: str) -> str:
    """The key without its caption."""
    return key.partition("-")[0]


class Entry(BaseModel, frozen=True):
    """It outlives releases in a compacted topic: add optional fields, and change none.

    An entry on a caption is version 2, so that a worker which knows only version 1 skips it and
    does not take it for a decision on the bare picture.
    """

    version: Literal[1, 2] = 1
    sha256: Hex256 | None = None  # absent for a hash from an imported list
    decision: Ruling
    decided_at: DecidedAt
    moderator: str | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    pdq: Hex256 | None = None  # only of a block, and only if its quality is enough to match
    text: str | None = Field(default=None, repr=False)  # None is unknown, and "" is no words
    overlay_text: str | None = Field(default=None, repr=False)  # in place of `text`
    overlay_sha256: Hex256 | None = None  # in place of `overlay_text`, until that is known
    embedding: Embedding | None = Field(default=None, repr=False)  # only of a block

    @model_validator(mode="after")
    def _names_an_image(self) -> Self:
        if not self.sha256 and not (self.pdq and self.decision == "block"):
            raise ValueError("an entry needs a sha256 or, for a block, a pdq")
        captions = bool(self.overlay_text) + bool(self.overlay_sha256)
        if captions != self.version - 1 or (captions and not self.sha256):
            raise ValueError("version 2 is for a sha256 with an overlay_text or else its hash")
        return self

    @property
    def key(self) -> str:
        """The entry's name, and its key in the topic."""
        if self.overlay_sha256:
            return f"{self.sha256}-{self.overlay_sha256}"
        return entry_key(self.sha256, self.overlay_text) if self.sha256 else f"{PDQ_KEY}{self.pdq}"

    @property
    def words(self) -> str | None:
        return self.overlay_text or self.text

    @property
    def is_incomplete(self) -> bool:
        """Whether it is a block that lacks something that its image may give."""
        if self.decision != "block":
            return False
        if self.version == 1 and not self.text:  # a picture without words is not encoded
            return self.text is None or not self.pdq
        return not (self.pdq and is_current(self.embedding))

    def completed(self, pdq: Pdq | None, text: str | None, embedding: str | None = None) -> Self:
        """A block with what it lacks of the things that were found in its image."""
        lacks_text = self.version == 1 and self.text is None
        known = {
            "pdq": self.pdq or matchable(pdq),
            "text": text if lacks_text else self.text,
            "embedding": self.embedding
            if is_current(self.embedding)
            else embedding or self.embedding,
        }
        return self.model_copy(update=known)

    def with_caption(self, words: str | None) -> Self:
        """With `words` as its `overlay_text`, if it has only their hash."""
        if not (words and self.overlay_sha256 == caption_hash(words)):
            return self
        return self.model_copy(update={"overlay_text": words, "overlay_sha256": None})

    def to_bytes(self) -> bytes:
        return self.model_dump_json(exclude_none=True).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            raise DataError(
                f"The bank entry is damaged or from a later memetag ({first_problem(error)})."
            ) from None


class Removal(BaseModel, frozen=True):
    removed: str
    decided_at: DecidedAt

    @property
    def key(self) -> str:
        return self.removed

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode()


class Match(BaseModel, frozen=True):
    """The bank's entry that covers a post. It never holds the entry's text."""

    entry: str = Field(
        description="The sha256 that was decided on, SHA256-HASH for one overlay_text on it, or "
        "pdq:HASH from a list."
    )
    kind: MatchKind = Field(
        description="The same bytes; the same picture and words; or too little of that to be sure."
    )
    decision: MatchDecision = Field(description="What the bank makes of this post.")
    distance: int | None = Field(
        description="Between the PDQ hashes; null for the same bytes, or if one is too plain."
    )
    moderator: str | None
    decided_at: Timestamp
    labels: dict[str, str]


def rank(decision: Entry | Removal | Match) -> Rank:
    """The later wins. At one moment a removal does, then a block, so that arrival never decides."""
    if isinstance(decision, Removal):
        return decision.decided_at, 2, 0, b""
    known, content = 0, b""
    if isinstance(decision, Entry):
        # One decision is written again when its picture has been seen.
        known = (decision.pdq is not None) + (decision.words is not None)
        known += is_current(decision.embedding)
        content = decision.to_bytes()
    return decision.decided_at, decision.decision == "block", known, content
