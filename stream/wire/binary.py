"""What Avro and Protobuf share: the limits on a record, and the JSON form of its values."""

import base64
import math

from pydantic import JsonValue
from pydantic_core import to_jsonable_python

from memetag.models.errors import BadPost

_MAX_DEPTH = 64
_MAX_VALUES = 100_000
# A value may take no bytes, and a worker bounds what it holds by its records' bytes.
_FREE_VALUES, _VALUES_PER_BYTE = 2048, 4


def invalid(cause: str) -> BadPost:
    return BadPost("invalid_record", f"The post cannot be read with its schema: {cause}.")


def too_deep() -> BadPost:
    return invalid(f"it is nested over {_MAX_DEPTH} deep")


class Budget:
    """The values that a record of this size may become."""

    def __init__(self, size: int) -> None:
        self._limit = self._left = min(_MAX_VALUES, _FREE_VALUES + _VALUES_PER_BYTE * size)

    def spend(self, values: int) -> None:
        self._left -= values
        if self._left < 0:
            raise invalid(f"it has over {self._limit} values")


def as_json(node: object, depth: int = 0) -> JsonValue:
    if depth > _MAX_DEPTH:
        raise too_deep()
    match node:
        case None | str() | int():
            return node
        case dict():
            # Sorted, since the order of a Protobuf map differs from one process to the next.
            return {key: as_json(node[key], depth + 1) for key in sorted(node)}
        case list():
            return [as_json(item, depth + 1) for item in node]
        case bytes():
            return base64.b64encode(node).decode()
        case float():
            return node if math.isfinite(node) else None
    return str(to_jsonable_python(node))  # a time, a decimal or a UUID
