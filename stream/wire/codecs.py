"""From a record that is framed for a Schema Registry to the document that paths are followed in.

A frame is a 0 and the schema's id, or a 1 and its GUID. It opens the value, or is a header.
"""

import asyncio
import re
from uuid import UUID

import filetype
from pydantic import JsonValue

from memetag.models.errors import BadPost, SetupError
from memetag.stream.settings import MAX_RECORD_BYTES, WireSettings
from memetag.stream.wire.binary import Cursor, invalid
from memetag.stream.wire.records import Record

_HEADER = "__value_schema_id"
# MP4, MOV, HEIC, AVIF and JPEG XL open with a 0 too: the size of a box, and then its type.
_PREFIX = re.compile(rb"\0(?!\0{4}|...(ftyp|JXL |moov|mdat|wide|free|skip))....", re.DOTALL)


def is_framed(record: Record) -> bool:
    return bool(_PREFIX.match(record.value or b"") or (record.headers and record.header(_HEADER)))


def refuse_framed(record: Record) -> None:
    """Under `--wire-format json`. A file that only looks framed, such as an icon, is left alone."""
    if is_framed(record) and not filetype.guess(record.value):
        raise BadPost(
            "wrong_wire_format",
            "The post is framed for a Schema Registry: set --wire-format to avro or protobuf, "
            "with --schema-registry-url.",
        )


class Codec:
    def __init__(self, settings: WireSettings) -> None:
        self._format = settings.wire_format
        try:
            from memetag.stream.wire.schemas import Schemas
        except ImportError as error:
            raise SetupError(
                f"--wire-format {self._format} needs `pip install 'memetag[schema-registry]'`."
            ) from error
        self.schemas = Schemas(settings)

    async def document(self, record: Record) -> JsonValue:
        """Of a framed record. Raises BadPost, or SetupError if the registry does not answer."""
        value = record.value or b""
        if len(value) > MAX_RECORD_BYTES:
            limit = MAX_RECORD_BYTES >> 20
            raise BadPost("too_large", f"The post is over the limit of {limit} MB.")
        body = Cursor(memoryview(value))
        frame = Cursor(memoryview(header)) if (header := record.header(_HEADER)) else body
        id = _schema_id(frame)
        reader = await self.schemas.reader(id, record.posted_at)
        await asyncio.sleep(0)  # so that a fetch of dense records never holds the event loop
        document = reader.read(body, _indexes(frame) if self._format == "protobuf" else [])
        if not isinstance(document, dict | list):
            raise invalid("it is a single value, with no fields")
        return document


def _schema_id(frame: Cursor) -> int | UUID:
    version = frame.take(1)[0]
    if version == 1:
        return UUID(bytes=bytes(frame.take(16)))
    # A registry's ids are positive and of 32 bits. It may answer another as it does in an outage.
    if version == 0 and (id := int.from_bytes(frame.take(4), signed=True)) > 0:
        return id
    raise BadPost("unknown_schema", "The post's frame holds no schema id.")


def _indexes(frame: Cursor) -> list[int]:
    """Which message of the .proto file it is, from the outermost inwards."""
    count = frame.signed()
    frame.count(depth=abs(count))
    return [frame.signed() for _ in range(count)] or [0]
