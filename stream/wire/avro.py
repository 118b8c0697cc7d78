"""Avro's binary encoding, as a JSON document.

fastavro parses the schema. Its reader is not used, since it sets no limit on depth or on values.
"""

import json
import struct
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any
from uuid import UUID

from fastavro import parse_schema
from pydantic import JsonValue

from memetag.stream.wire.binary import Cursor, as_base64, finite, invalid, text, timestamp

# By logical type: the nanoseconds in its unit, and the part of an ISO 8601 timestamp that it has.
_TIMES = {
    "date": (86_400 * 10**9, slice(10)),
    **{
        f"{kind}-{unit}": (nanoseconds, part)
        for unit, nanoseconds in (("millis", 10**6), ("micros", 1000), ("nanos", 1))
        for kind, part in (
            ("timestamp", slice(None)),
            ("local-timestamp", slice(-1)),
            ("time", slice(11, -1)),
        )
    },
}
_DECIMAL_BYTES = 64  # a longer one stays bytes: its digits would take quadratic time


class AvroReader:
    def __init__(self, schema: str, references: Mapping[str, str]) -> None:
        """Each of `references` stands after those that it names."""
        self._named: dict[str, Any] = {}
        for source in (*references.values(), schema):
            self._schema = parse_schema(json.loads(source), self._named)

    def read(self, cursor: Cursor, indexes: list[int]) -> JsonValue:
        document = self._value(cursor, self._schema, 0)
        if cursor.rest():
            raise invalid("bytes are left over")  # so it was written with another schema
        return document

    def _value(self, cursor: Cursor, schema: Any, depth: int) -> JsonValue:
        cursor.count(depth)
        if isinstance(schema, list):  # a union is the value of its branch
            schema = _choice(cursor, schema)
        if isinstance(schema, str):
            schema = self._named.get(schema) or {"type": schema}
        match schema["type"]:
            case "null":
                return None
            case "string":
                return text(cursor.take(cursor.signed()))
            case "record" | "error":
                fields = schema["fields"]
                return {f["name"]: self._value(cursor, f["type"], depth + 1) for f in fields}
            case "int" | "long":
                return _integer(cursor.signed(), schema)
            case "array":
                return [self._value(cursor, schema["items"], depth + 1) for _ in _items(cursor)]
            case "map":
                return {
                    text(cursor.take(cursor.signed())): self._value(
                        cursor, schema["values"], depth + 1
                    )
                    for _ in _items(cursor)
                }
            case "bytes":
                return _binary(cursor.take(cursor.signed()), schema)
            case "fixed":
                return _binary(cursor.take(schema["size"]), schema)
            case "enum":
                return str(_choice(cursor, schema["symbols"]))
            case "boolean":
                return bool(cursor.take(1)[0])
            case "float":
                return finite(*struct.unpack("<f", cursor.take(4)))
            case "double":
                return finite(*struct.unpack("<d", cursor.take(8)))
        raise invalid("the schema has a union in a union")


def _choice(cursor: Cursor, choices: list[Any]) -> Any:
    if not 0 <= (index := cursor.signed()) < len(choices):
        raise invalid("a union or an enum has no such member")
    return choices[index]


def _items(cursor: Cursor) -> Iterator[int]:
    """One step for each item of an array or a map, which come in blocks."""
    while count := cursor.signed():
        if count < 0:
            cursor.signed()  # the block's size
        yield from range(abs(count))


def _integer(number: int, schema: dict[str, Any]) -> JsonValue:
    if not (time := _TIMES.get(str(schema.get("logicalType")))):
        return number
    nanoseconds, part = time
    moment = timestamp(number * nanoseconds // 1000)
    return moment and moment[part]


def _binary(data: memoryview, schema: dict[str, Any]) -> str:
    logical = schema.get("logicalType")
    if logical == "decimal" and len(data) <= _DECIMAL_BYTES:
        return str(Decimal(f"{int.from_bytes(data, signed=True)}e-{schema.get('scale') or 0}"))
    if logical == "uuid" and len(data) == 16:
        return str(UUID(bytes=bytes(data)))
    return as_base64(data)
