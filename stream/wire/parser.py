"""From a record to a post. Whatever the bytes, the result is a post that can be given a verdict."""

import json
import logging
import math
import re
from bisect import bisect_left
from codecs import BOM_UTF8
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError
from pydantic_core import from_json, to_json

from memetag.models.errors import BadPost, first_problem
from memetag.models.post import (
    DATA_URL,
    MAX_TEXT_CHARS,
    Content,
    Envelope,
    check_size,
    check_text,
    from_base64,
)
from memetag.stream.settings import MAX_RECORD_BYTES, FieldSettings
from memetag.stream.wire.records import Record

# Ids and metadata are copied to the verdict, which must fit a topic's default limit of 1 MB.
MAX_ID_CHARS = 4096
MAX_METADATA_BYTES = 256 * 2**10
MAX_URL_CHARS = 16_384
MAX_JSON_DEPTH = 64
MAX_JSON_VALUES = 100_000
_PLAIN_KEY_BYTES = MAX_ID_CHARS // len(r"\xff")  # within the limit, whatever the bytes
_ESCAPED_ID_BYTES = MAX_ID_CHARS * len(r"\ud83d\ude00")

_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s{0,4096}[{\[]")

log = logging.getLogger(__name__)
Id = Annotated[str, Field(max_length=MAX_ID_CHARS)]


class JsonPost(BaseModel):
    """One image to judge. Unknown fields are ignored; null and "" mean absent."""

    model_config = ConfigDict(
        title="Post",
        strict=True,
        json_schema_extra={"anyOf": [{"required": ["image_base64"]}, {"required": ["image_url"]}]},
    )

    id: Id | int | float | None = Field(default=None, description="By default, the record's key.")
    post_id: Id | int | float | None = Field(
        default=None, description="Groups the images of one post."
    )
    image_base64: str | None = Field(
        default=None, description="Standard or URL-safe, or a data: URL. It wins over image_url."
    )
    image_url: str | None = Field(default=None, description="HTTP(S), on a listed host.")
    overlay_text: str | None = Field(
        default=None,
        description="The words in the picture. Replaces OCR.",
        json_schema_extra={"maxLength": MAX_TEXT_CHARS},
    )
    metadata: dict[str, Any] | None = Field(default=None, description="Copied to the verdict.")


@dataclass(frozen=True, kw_only=True)
class Link:
    """An image that is still to be downloaded."""

    url: str = field(repr=False)
    overlay_text: str | None = field(default=None, repr=False)


class ParsedPost(NamedTuple):
    record: Record
    envelope: Envelope
    body: Content | Link | BadPost


class Parser:
    def __init__(self, settings: FieldSettings) -> None:
        self._paths = {
            name: getattr(settings, f"{name}_path").split(".") for name in JsonPost.model_fields
        }

    def parse(self, record: Record) -> ParsedPost:
        """A bad post keeps as much of its envelope as could be read."""
        key = _decode(record.key)
        fields: dict[str, Any] = {"id": key, "post_id": None, "metadata": None}
        body: Content | Link | BadPost
        try:
            body = self._read(record, fields)
        except BadPost as problem:
            # Its traceback would keep the parsed document alive for as long as the post is.
            body = BadPost(problem.code, problem.message)
        envelope = Envelope(
            id=_identifier(fields["id"]) or _identifier(key) or str(record.source),
            post_id=_identifier(fields["post_id"]),
            metadata=fields["metadata"] if _fits(fields["metadata"]) else {},
            posted_at=record.posted_at,
            source=record.source,
        )
        return ParsedPost(record, envelope, body)

    def _read(self, record: Record, fields: dict[str, Any]) -> Content | Link:
        """Puts each field into `fields` as it is found: JSON wins over headers and the key."""
        value = record.value or b""
        if record.headers:
            fields |= _headers(record)
        if not value:
            raise BadPost("empty_image", "The record has no value.")
        if not is_json(value):
            if len(record.key or b"") > _PLAIN_KEY_BYTES:
                _validate(fields)
            check_size(len(value))
            return Content(image=value)

        try:
            document = _load(value, "The post")
        except BadPost:
            fields |= self._fields(_readable_start(value), ("id", "post_id"))
            raise
        fields |= self._fields(document, self._paths)
        post = _validate(fields)
        check_text(post.overlay_text or "")
        url = post.image_url or ""
        if encoded := post.image_base64 or (DATA_URL.match(url) and url):
            return Content(image=from_base64(encoded), overlay_text=post.overlay_text)
        if len(url) > MAX_URL_CHARS:
            raise BadPost("invalid_url", f"image_url is over {MAX_URL_CHARS} characters.")
        if url:
            return Link(url=url, overlay_text=post.overlay_text)
        names = [".".join(self._paths[name]) for name in ("image_base64", "image_url")]
        raise BadPost("invalid_post", f"The post has neither {names[0]} nor {names[1]}.")

    def _fields(self, document: JsonValue, names: Iterable[str]) -> dict[str, JsonValue]:
        found = {name: _find(document, self._paths[name]) for name in names}
        return {name: value for name, value in found.items() if value not in (None, "")}


def _headers(record: Record) -> dict[str, JsonValue]:
    """A bad one is left out: it may be another program's, and is no reason to skip the image."""
    fields: dict[str, JsonValue] = {}
    for name in ("post_id", "metadata"):
        if header := record.header(name):
            try:
                value = _load(header, "It") if name == "metadata" else _decode(header)
                _validate({name: value})
            except BadPost as problem:
                extra = record.for_log(seldom=True)
                log.warning("Left out a post's %s header: %s", name, problem.message, extra=extra)
            else:
                fields[name] = value
    return fields


def _readable_start(text: bytes) -> JsonValue:
    """Of JSON that is refused, what stands before the fault, without its long strings."""
    pieces = text.removeprefix(BOM_UTF8).split(b'"', MAX_JSON_VALUES)
    start = b'"'.join(p if len(p) <= _ESCAPED_ID_BYTES else b"" for p in pieces)[:MAX_JSON_VALUES]

    def read(length: int) -> JsonValue:
        try:
            # A number at the end may have lost digits.
            node: JsonValue = from_json(
                start[:length].rstrip(b"0123456789.eE+-"), allow_partial=True
            )
        except ValueError:
            return None
        return node

    first = start.find(b"{") + 1
    return read(bisect_left(range(len(start) + 1), True, first, key=lambda n: read(n) is None) - 1)


def is_json(value: bytes) -> bool:
    """No image format starts as a JSON object or list does."""
    return _JSON_START.match(value) is not None


def _validate(fields: dict[str, Any]) -> JsonPost:
    try:
        post = JsonPost.model_validate(fields)
    except ValidationError as error:
        # Pydantic names the member of a union that failed, which means nothing to a poster.
        problem = first_problem(error).replace(".constrained-str", "")
        raise BadPost("invalid_post", f"{problem}.") from None
    if post.metadata and not _fits(post.metadata):
        raise BadPost("invalid_post", f"metadata is over {MAX_METADATA_BYTES >> 10} KB.")
    return post


def _fits(metadata: object) -> bool:
    return isinstance(metadata, dict) and len(to_json(metadata)) <= MAX_METADATA_BYTES


def _identifier(value: object) -> str | None:
    text = str(value) if type(value) in (str, int, float) else ""
    return text if 0 < len(text) <= MAX_ID_CHARS else None


def _decode(text: bytes | None) -> str | None:
    # Escapes, unlike replacement marks, keep two binary keys apart.
    return text[: 4 * MAX_ID_CHARS + 1].decode(errors="backslashreplace") if text else None


def _find(node: JsonValue, path: list[str]) -> JsonValue:
    for step in path:
        if isinstance(node, dict):
            node = node.get(step)
        elif isinstance(node, list) and step.isdecimal() and int(step) < len(node):
            node = node[int(step)]
        else:
            return None
    return node


def _load(text: bytes, what: str) -> JsonValue:
    if len(text) > MAX_RECORD_BYTES:
        raise BadPost("too_large", f"{what} is over the limit of {MAX_RECORD_BYTES >> 20} MB.")
    # Counted before parsing: 30 MB of "[]," would take seconds and most of a gigabyte.
    marks = (b",", b"[", b"{")
    if len(text) > MAX_JSON_VALUES and sum(map(text.count, marks)) > MAX_JSON_VALUES:
        raise BadPost("invalid_json", f"{what} has over {MAX_JSON_VALUES} values.")
    try:
        return _clean(json.loads(text.decode("utf-8-sig"), strict=False), MAX_JSON_DEPTH)
    except RecursionError:
        raise BadPost("invalid_json", f"{what} is nested over {MAX_JSON_DEPTH} deep.") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at character {error.pos}"
    except UnicodeDecodeError:
        cause = "it is not UTF-8"
    except ValueError:
        cause = "a number is too long"
    raise BadPost("invalid_json", f"{what} is not valid JSON: {cause}.")


def _clean(node: JsonValue, depth: int) -> JsonValue:
    """Replace what Python reads and no verdict can hold: NaN, and half of a surrogate pair."""
    if isinstance(node, str):
        return _whole(node)
    if isinstance(node, float):
        return node if math.isfinite(node) else None
    if not isinstance(node, dict | list):
        return node
    if not depth:
        raise RecursionError
    if isinstance(node, list):
        return [_clean(item, depth - 1) for item in node]
    return {_whole(key): _clean(item, depth - 1) for key, item in node.items()}


def _whole(text: str) -> str:
    return text if text.isascii() else text.encode(errors="replace").decode()
