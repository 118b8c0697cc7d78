"""A Kafka record, and the headers that follow it into the retry and dead-letter topics."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError
from pydantic_core import from_json, to_json

from memetag.models.post import Source

Headers = Sequence[tuple[str, bytes | None]]

HEADER_PREFIX = "memetag."
# W3C Trace Context. A later version may add fields.
_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}(-[!-~]{1,256})?")
_TRACESTATE = re.compile(rb"[ -~\t]{1,512}")
_YEAR_9999_MS = 253_370_764_800_000


@dataclass(frozen=True, kw_only=True)
class Record:
    source: Source
    posted_at: datetime | None
    key: bytes | None = field(repr=False)
    value: bytes | None = field(repr=False)
    headers: Headers = field(default=(), repr=False)
    history: "History | None" = None  # if it came through the retry topic

    @property
    def size(self) -> int:
        size = len(self.key or b"") + len(self.value or b"")
        for name, value in self.headers:
            size += len(name) + len(value or b"")
        return size

    @property
    def trace(self) -> Headers:
        """The trace's headers, to pass on. Malformed ones are dropped, as the standard has it."""
        if not (self.headers and self.trace_id):
            return ()
        parent, state = ("traceparent", self.header("traceparent")), self.header("tracestate")
        return [parent, ("tracestate", state)] if _TRACESTATE.fullmatch(state or b"") else [parent]

    @property
    def trace_id(self) -> str | None:
        parent = _TRACEPARENT.fullmatch(self.header("traceparent") or b"")
        return parent[1].decode() if parent else None

    def header(self, name: str) -> bytes | None:
        """The last of that name, as Kafka's own clients have it."""
        return dict(self.headers).get(name)

    def for_log(self, *, seldom: bool = False) -> dict[str, object]:
        """A log call's `extra`."""
        return {**dict(self.source), "trace_id": self.trace_id, "seldom": seldom}


class LinkState(BaseModel, frozen=True):
    """What became of one of a post's links, so that a later try repeats no finished work."""

    sha256: str | None = None  # once it has been downloaded
    cut_short: bool | None = None
    error: tuple[str, str] | None = None  # the code and message of a failure that will not pass
    code: str | None = None  # of one that may pass, if the next try must know of it

    @property
    def is_judged(self) -> bool:
        return bool(self.sha256) and not (self.error or self.cut_short)


_FromHeader = BeforeValidator(lambda value: from_json(value) if isinstance(value, str) else value)


class History(BaseModel, frozen=True, validate_by_name=True, allow_inf_nan=False):
    """Where a record first stood and what happened since. Each field is a `memetag.*` header."""

    topic: str = Field(alias="source.topic")
    partition: int = Field(alias="source.partition")
    offset: int = Field(alias="source.offset")
    posted_at: datetime | None = None

    failures: int = Field(default=0, ge=0, alias="retry.failures")
    failing_since: float | None = Field(default=None, alias="retry.since")
    due: float | None = Field(default=None, alias="retry.due")
    # Of the verdict that went out for the post's other parts while a link was failing.
    verdict_id: str | None = Field(default=None, alias="retry.verdict_id")
    links: Annotated[dict[str, LinkState] | None, _FromHeader] = None  # by `Link.name`

    id: str | None = None
    code: str | None = Field(default=None, alias="error.code")
    message: str | None = Field(default=None, alias="error.message")
    pointer: bool | None = None

    @classmethod
    def start(cls, record: Record) -> Self:
        """Of an earlier history, it keeps only the links that were judged."""
        links = (record.history and record.history.links) or {}
        judged = {name: link for name, link in links.items() if link.is_judged}
        place = {**dict(record.source), "posted_at": record.posted_at}
        return cls.model_validate({**place, "links": judged or None})

    @classmethod
    def read(cls, record: Record) -> Self | None:
        """None for a record that memetag did not write. Never trust one from the posts topic."""
        ours = {
            name.removeprefix(HEADER_PREFIX): value.decode(errors="replace")
            for name, value in record.headers
            if name.startswith(HEADER_PREFIX) and value is not None
        }
        try:
            return cls.model_validate(ours)
        except ValidationError:
            return None

    @property
    def source(self) -> Source:
        return Source(topic=self.topic, partition=self.partition, offset=self.offset)

    def restore(self, record: Record) -> Record:
        """The record as it was first posted."""
        return replace(record, source=self.source, posted_at=self.posted_at, history=self)

    def headers(self, original: Headers = ()) -> Headers:
        """The poster's headers, then these."""
        fields = self.model_dump(mode="json", by_alias=True, exclude_none=True)
        return [
            *(header for header in original if not header[0].startswith(HEADER_PREFIX)),
            *((HEADER_PREFIX + name, _text(value).encode()) for name, value in fields.items()),
        ]


def _text(value: object) -> str:
    return to_json(value).decode() if isinstance(value, bool | dict) else str(value)


def moment(timestamp_ms: int | None) -> datetime | None:
    """A producer may send no timestamp, or one in the wrong unit."""
    if timestamp_ms is None or not 0 <= timestamp_ms < _YEAR_9999_MS:
        return None
    return datetime.fromtimestamp(timestamp_ms / 1000, UTC)
