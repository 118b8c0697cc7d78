"""From a record that is framed for a Schema Registry to the document that paths are followed in.

The frame names the schema. It opens the value, or is a header.
"""

import asyncio
import re

import filetype
from pydantic import JsonValue

from memetag.models.errors import BadPost, SetupError
from memetag.stream.settings import MAX_RECORD_BYTES, WireSettings
from memetag.stream.wire.binary import as_json, invalid, too_deep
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
        try:
            from memetag.stream.wire.schemas import Schemas
        except ImportError as error:
            raise SetupError(
                f"--wire-format {settings.wire_format} needs "
                "`pip install 'memetag[schema-registry]'`."
            ) from error
        self.schemas = Schemas(settings)

    async def document(self, record: Record) -> JsonValue:
        """Of a framed record. Raises BadPost, or SetupError if the registry does not answer."""
        value = record.value or b""
        if len(value) > MAX_RECORD_BYTES:
            limit = MAX_RECORD_BYTES >> 20
            raise BadPost("too_large", f"The post is over the limit of {limit} MB.")
        header = record.header(_HEADER)
        reader = await self.schemas.reader(header or value, record.posted_at)
        await asyncio.sleep(0)  # so that a fetch of dense records never holds the event loop
        try:
            indexes, length = self.schemas.message(header or value)
            document = as_json(reader.read(value if header else value[length:], indexes))
        except BadPost:
            raise
        except RecursionError:
            raise too_deep() from None
        except Exception as error:  # noqa: BLE001 (the libraries raise all kinds for bad bytes)
            # Without its words, which may quote the post.
            raise invalid(f"it is damaged or cut short ({type(error).__name__})") from None
        if not isinstance(document, dict | list):
            raise invalid("it is a single value, with no fields")
        return document
