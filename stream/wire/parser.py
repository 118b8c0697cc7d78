"""From a record to a post. Whatever the bytes, the result is a post that can be given a verdict."""

import hashlib
import json
import logging
import math
import re
from bisect import bisect_left
from codecs import BOM_UTF8
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError
from pydantic_core import from_json, to_json

from memetag.models.captions import Caption
from memetag.models.errors import BadPost, first_problem
from memetag.models.post import (
    DATA_URL,
    MAX_PARTS,
    MAX_TEXT_CHARS,
    PARTS_LEFT_OUT,
    Content,
    Envelope,
    check_size,
    check_text,
    from_base64,
    visible,
)
from memetag.stream.settings import MAX_RECORD_BYTES, FieldSettings
from memetag.stream.wire.codecs import Codec, is_framed, refuse_framed
from memetag.stream.wire.paths import FieldPath, Item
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
_Model = TypeVar("_Model", bound=BaseModel)


class JsonImage(BaseModel):
    """One image or clip of a post."""

    model_config = ConfigDict(title="Image", strict=True)

    image_base64: str | None = Field(
        default=None, description="Standard or URL-safe, or a data: URL. It wins over image_url."
    )
    image_url: str | None = Field(default=None, description="HTTP(S), on a listed host.")
    overlay_text: str | None = Field(
        default=None,
        description="The words in the picture. Replaces OCR.",
        json_schema_extra={"maxLength": MAX_TEXT_CHARS},
    )


class JsonPost(JsonImage):
    """A post to judge. Unknown fields are ignored; null and "" mean absent."""

    model_config = ConfigDict(
        title="Post",
        json_schema_extra={
            "anyOf": [{"required": [n]} for n in ("image_base64", "image_url", "images", "caption")]
        },
    )

    id: Id | int | float | None = Field(default=None, description="By default, the record's key.")
    post_id: Id | int | float | None = Field(default=None, description="Copied to the verdict.")
    images: list[JsonImage] | None = Field(
        default=None, description=f"The post's parts. The first {MAX_PARTS} are judged."
    )
    caption: str | int | float | None = Field(
        default=None, description="What the poster typed. It never replaces OCR."
    )
    metadata: dict[str, Any] | None = Field(default=None, description="Copied to the verdict.")


@dataclass(frozen=True, kw_only=True)
class Link:
    """An image that is still to be downloaded."""

    url: str = field(repr=False)
    overlay_text: str | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        """For headers: it stays the same if the paths change, and gives away no signature."""
        return hashlib.sha256(f"{self.url}\n{self.overlay_text}".encode()).hexdigest()[:16]


class ParsedPost(NamedTuple):
    """A part or a caption that cannot be read spoils only itself."""

    record: Record
    envelope: Envelope
    parts: Sequence[Content | Link | BadPost] = ()
    caption: Caption | BadPost | None = None
    unexamined: tuple[str, ...] = ()
    problem: BadPost | None = None  # why none of it could be read


_Body = tuple[Sequence[Content | Link | BadPost], Caption | BadPost | None, tuple[str, ...]]


class ImagePaths(NamedTuple):
    base64: FieldPath
    url: FieldPath
    overlay_text: FieldPath

    def lacking(self, item: Item = ()) -> BadPost:
        neither = f"{self.base64.at(item)} nor {self.url.at(item)}"
        return BadPost("invalid_post", f"The post has neither {neither}.")


class Parser:
    def __init__(self, settings: FieldSettings) -> None:
        self._codec = None if settings.wire_format == "json" else Codec(settings)
        names = ("id", "post_id", "metadata", "caption", *JsonImage.model_fields)
        self.paths = {name: FieldPath(getattr(settings, f"{name}_path")) for name in names}
        own = ImagePaths(*(self.paths[name] for name in JsonImage.model_fields))
        self._images = [own]
        if (str(own.base64), str(own.url)) == ("image_base64", "image_url"):
            listed = (FieldPath(f"images.*.{name}") for name in JsonImage.model_fields)
            self._images.append(ImagePaths(*listed))

    async def parse(self, record: Record) -> ParsedPost:
        """A bad post keeps as much of its envelope as could be read."""
        key = _decode(record.key)
        fields: dict[str, Any] = {"id": key, "post_id": None, "metadata": None}
        try:
            body, problem = await self._read(record, fields), None
        except BadPost as error:
            body, problem = ((), None, ()), _detached(error)
        envelope = Envelope(
            id=_identifier(fields["id"]) or _identifier(key) or str(record.source),
            post_id=_identifier(fields["post_id"]),
            metadata=fields["metadata"] if _fits(fields["metadata"]) else {},
            posted_at=record.posted_at,
            source=record.source,
        )
        return ParsedPost(record, envelope, *body, problem)

    async def document(self, record: Record) -> JsonValue:
        """Where bytes become what the paths are followed in. None for a raw image.

        Raises BadPost, or SetupError if the Schema Registry does not answer.
        """
        if self._codec and is_framed(record):
            return await self._codec.document(record)
        if is_json(value := record.value or b""):
            return _load(value, "The post")
        refuse_framed(record)
        return None

    async def _read(self, record: Record, fields: dict[str, Any]) -> _Body:
        """Puts each field into `fields` as it is found: JSON wins over headers and the key."""
        value = record.value or b""
        if record.headers:
            fields |= _headers(record)
        if not value:
            raise BadPost("empty_image", "The record has no value.")
        try:
            document = await self.document(record)
        except BadPost:
            if is_json(value):
                fields |= self._fields(_readable_start(value), ("id", "post_id"))
            raise
        if document is None:
            if len(record.key or b"") > _PLAIN_KEY_BYTES:
                _check_envelope(fields)
            check_size(len(value))
            return [Content(image=value)], None, ()

        fields |= self._fields(document, ("id", "post_id", "metadata"))
        _check_envelope(fields)
        return self._body(document)

    def _body(self, document: JsonValue) -> _Body:
        parts: list[Content | Link | BadPost] = []
        empty_list = left_out = False
        for paths in self._images:
            if not (paths.base64.starts_in(document) or paths.url.starts_in(document)):
                continue
            encoded, urls = paths.base64.find(document), paths.url.find(document)
            empty_list |= encoded.empty_list or urls.empty_list
            left_out |= encoded.left_out or urls.left_out
            # By list and item, so that one item's link and bytes are one part.
            images: dict[tuple[str, Item], dict[str, JsonValue]] = {}
            for item, value in encoded.values.items():
                images[paths.base64.list, item] = {"image_base64": value}
            for item, value in urls.values.items():
                images.setdefault((paths.url.list, item), {})["image_url"] = value
            if not images:
                continue
            overlays, theirs = paths.overlay_text.find(document).values, paths.overlay_text.list
            parallel = theirs not in (paths.base64.list, paths.url.list)
            room = MAX_PARTS - len(parts)
            for (listed, item), image in islice(images.items(), room):
                overlay = overlays.get(item) if parallel or listed == theirs else None
                parts.append(_part(image | {"overlay_text": overlay}) or paths.lacking(item))
            left_out |= len(images) > room
        caption = self._caption(document)
        if not (parts or caption or empty_list):
            raise self._images[0].lacking()
        return parts, caption, (PARTS_LEFT_OUT,) if left_out else ()

    def _caption(self, document: JsonValue) -> Caption | BadPost | None:
        path = self.paths["caption"]
        if (typed := path.value(document)) is None:
            return None
        if type(typed) not in (str, int, float):
            return BadPost("invalid_post", f"{path} is not text.")
        return Caption.of(str(typed))

    def _fields(self, document: JsonValue, names: Iterable[str]) -> dict[str, JsonValue]:
        found = {name: self.paths[name].value(document) for name in names}
        return {name: value for name, value in found.items() if value not in (None, "")}


def _part(fields: dict[str, JsonValue]) -> Content | Link | BadPost | None:
    """None if it has no image."""
    try:
        image = _validate(JsonImage, fields)
        check_text(image.overlay_text or "")
        url = image.image_url or ""
        if encoded := image.image_base64 or (DATA_URL.match(url) and url):
            return Content(image=from_base64(encoded), overlay_text=image.overlay_text)
    except BadPost as problem:
        return _detached(problem)
    if len(url) > MAX_URL_CHARS:
        return BadPost("invalid_url", f"image_url is over {MAX_URL_CHARS} characters.")
    return Link(url=url, overlay_text=visible(image.overlay_text)) if url else None


def _detached(problem: BadPost) -> BadPost:
    """Its traceback would keep the parsed document alive for as long as the post is."""
    return BadPost(problem.code, problem.message)


def _headers(record: Record) -> dict[str, JsonValue]:
    """A bad one is left out: it may be another program's, and is no reason to skip the image."""
    fields: dict[str, JsonValue] = {}
    for name in ("post_id", "metadata"):
        if header := record.header(name):
            try:
                value = _load(header, "It") if name == "metadata" else _decode(header)
                _check_envelope({name: value})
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


def _validate(model: type[_Model], fields: dict[str, Any]) -> _Model:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        # Pydantic names the member of a union that failed, which means nothing to a poster.
        problem = first_problem(error).replace(".constrained-str", "")
        raise BadPost("invalid_post", f"{problem}.") from None


def _check_envelope(fields: dict[str, Any]) -> None:
    if (metadata := _validate(JsonPost, fields).metadata) and not _fits(metadata):
        raise BadPost("invalid_post", f"metadata is over {MAX_METADATA_BYTES >> 10} KB.")


def _fits(metadata: object) -> bool:
    return isinstance(metadata, dict) and len(to_json(metadata)) <= MAX_METADATA_BYTES


def _identifier(value: object) -> str | None:
    text = str(value) if type(value) in (str, int, float) else ""
    return text if 0 < len(text) <= MAX_ID_CHARS else None


def _decode(text: bytes | None) -> str | None:
    # Escapes, unlike replacement marks, keep two binary keys apart.
    return text[: 4 * MAX_ID_CHARS + 1].decode(errors="backslashreplace") if text else None


def _load(text: bytes, what: str) -> JsonValue:
    if len(text) > MAX_RECORD_BYTES:
        raise BadPost("too_large", f"{what} is over the limit of {MAX_RECORD_BYTES >> 20} MB.")
    # Counted before parsing: 30 MB of "[]," would take seconds and most of a gigabyte.
    # On base64, `replace` finds a byte 30 times faster than `count` does.
    marks = (len(text) - len(text.replace(m, b"", MAX_JSON_VALUES + 1)) for m in (b",", b"[", b"{"))
    if len(text) > MAX_JSON_VALUES and sum(marks) > MAX_JSON_VALUES:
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
