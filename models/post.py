"""A post: its parts and its caption, and what its verdict must carry back."""

import binascii
import hashlib
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Annotated
from unicodedata import normalize

from pydantic import BaseModel, JsonValue, PlainSerializer, WithJsonSchema

from memetag.models.errors import BadPost

MAX_IMAGE_BYTES = 20 * 2**20
MAX_TEXT_CHARS = 20_000
MAX_PARTS = 20
PARTS_LEFT_OUT = "parts"  # in `unexamined`, for a post with images that were not judged


def check_size(image_bytes: int) -> None:
    if image_bytes > MAX_IMAGE_BYTES:
        raise BadPost("too_large", f"The image is over the limit of {MAX_IMAGE_BYTES >> 20} MB.")


def is_too_long(text: str) -> bool:
    # One character can spell out as 18, and a token can be as short as a byte.
    return len(text) > MAX_TEXT_CHARS or len(normalize("NFKC", text).encode()) > 2 * MAX_TEXT_CHARS


def check_text(text: str) -> None:
    if is_too_long(text):
        raise BadPost(
            "text_too_long",
            f"overlay_text is over {MAX_TEXT_CHARS:,} characters or {2 * MAX_TEXT_CHARS:,} bytes.",
        )


def visible(text: str | None) -> str | None:
    if not text:
        return None
    text = text.encode(errors="replace").decode().strip()
    return text if any(c.isprintable() and not c.isspace() for c in text) else None


def content_key(sha256: str, words: str | None) -> str:
    """Equal for two posts exactly when the models would see the same thing."""
    return sha256 if words is None else f"{sha256}-{hashlib.sha256(words.encode()).hexdigest()}"


class Source(BaseModel, frozen=True):
    """Where a post stood in Kafka."""

    topic: str
    partition: int
    offset: int

    def __str__(self) -> str:
        return f"{self.topic}:{self.partition}:{self.offset}"


@dataclass(frozen=True, kw_only=True)
class Content:
    """All that the models see of one part of a post. Blank `overlay_text` means absent."""

    image: bytes = field(repr=False)
    overlay_text: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "overlay_text", visible(self.overlay_text))

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.image).hexdigest()

    @cached_property
    def key(self) -> str:
        return content_key(self.sha256, self.overlay_text)


@dataclass(frozen=True, kw_only=True)
class Envelope:
    """The fields of a post that are copied to its verdict and never judged."""

    id: str
    post_id: str | None = None
    metadata: dict[str, JsonValue] = field(default_factory=dict)
    posted_at: datetime | None = None
    source: Source | None = None


def utc_milliseconds(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


Timestamp = Annotated[
    datetime,
    PlainSerializer(utc_milliseconds, when_used="json"),
    WithJsonSchema({"type": "string", "format": "date-time"}),
]


DATA_URL = re.compile(r"\s{0,64}data:[^,]{0,256};base64,", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def from_base64(text: str) -> bytes:
    if prefix := DATA_URL.match(text):
        text = text[prefix.end() :]
    digits = text.encode().translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    check_size(len(digits) * 3 // 4)
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error:
        raise BadPost("invalid_base64", "The image is not valid base64.") from None
