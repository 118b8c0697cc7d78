"""Avro, read by fastavro within a budget."""

import io
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from fastavro import parse_schema, schemaless_reader
from fastavro.read import LOGICAL_READERS

from memetag.stream.wire.binary import Budget, invalid

_LOGICAL_BYTES = 64  # the digits of a longer decimal would take quadratic time
_MAY_TAKE_NO_BYTES = ("null", "record", "error")

_budget: ContextVar[Budget] = ContextVar("budget")


class AvroReader:
    def __init__(self, schema: str, references: Mapping[str, str]) -> None:
        """Each of `references` stands after those that it names."""
        named: dict[str, Any] = {}
        for source in references.values():
            parse_schema(json.loads(source, object_hook=_counted), named)
        # In a record, since only a record's schema carries the named types to the reader.
        field = {"name": "post", "type": json.loads(schema, object_hook=_counted)}
        self._schema = parse_schema({"type": "record", "name": "_Post", "fields": [field]}, named)

    def read(self, data: bytes, indexes: list[int]) -> object:
        _budget.set(Budget(len(data)))
        file = _CountedFile(data)
        record: Any = schemaless_reader(file, self._schema, handle_unicode_errors="replace")
        if file.tell() < len(data):
            raise invalid("bytes are left over")  # so it was written with another schema
        return record["post"]


class _CountedFile(io.BytesIO):
    def read(self, size: int | None = -1) -> bytes:
        _budget.get().spend(1)
        return super().read(size)


def _counted(node: dict[str, Any]) -> dict[str, Any]:
    """The file never sees a value that takes no bytes, so a logical type of ours counts those."""
    if node.get("items") == "null":
        node["items"] = _counted({"type": "null"})
    if node.get("type") in _MAY_TAKE_NO_BYTES:
        node["logicalType"] = "counted"
    return node


def _count(value: dict[str, object] | None, *schemas: object) -> object:
    _budget.get().spend(len(value) if value else 1)
    return value


def _lenient(convert: Callable[..., object], value: object, *schemas: object) -> object:
    """A timestamp in the wrong unit, or an empty UUID, is no reason to leave a post unjudged."""
    if not isinstance(value, bytes) or len(value) <= _LOGICAL_BYTES:
        with suppress(ValueError, ArithmeticError):
            return convert(value, *schemas)
    return value


LOGICAL_READERS.update({name: partial(_lenient, read) for name, read in LOGICAL_READERS.items()})
LOGICAL_READERS.update({f"{kind}-counted": _count for kind in _MAY_TAKE_NO_BYTES})
