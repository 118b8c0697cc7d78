"""What Avro and Protobuf share: varints, limits, and the JSON form of their values."""

import base64
import math
from datetime import UTC, datetime, timedelta

from memetag.models.errors import BadPost

MAX_DEPTH = 64
MAX_VALUES = 100_000
# A value may take no bytes, and a worker bounds what it holds by its records' bytes.
_FREE_VALUES, _VALUES_PER_BYTE = 2048, 4
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def invalid(cause: str) -> BadPost:
    return BadPost("invalid_record", f"The post cannot be read with its schema: {cause}.")


class Cursor:
    """Reads a record from its start, and raises BadPost at its end or at a limit."""

    def __init__(self, data: memoryview) -> None:
        self.at = 0
        self._data = data
        self._limit = self._left = min(MAX_VALUES, _FREE_VALUES + _VALUES_PER_BYTE * len(data))

    def count(self, depth: int, values: int = 1) -> None:
        """Call before making values."""
        self._left -= values
        if self._left < 0:
            raise invalid(f"it has over {self._limit} values")
        if depth > MAX_DEPTH:
            raise invalid(f"it is nested over {MAX_DEPTH} deep")

    def take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self._data) - self.at:
            raise invalid("it is cut short")
        self.at += size
        return self._data[self.at - size : self.at]

    def rest(self) -> memoryview:
        return self._data[self.at :]

    def unsigned(self) -> int:
        number = 0
        for size, byte in enumerate(self._data[self.at : self.at + 10]):
            number |= (byte & 0x7F) << 7 * size
            if byte < 0x80:
                self.at += size + 1
                return number
        raise invalid("a number has no end")

    def signed(self) -> int:
        zigzag = self.unsigned()
        return (zigzag >> 1) ^ -(zigzag & 1)


def text(data: bytes | memoryview) -> str:
    return str(data, errors="replace")


def as_base64(data: bytes | memoryview) -> str:
    return base64.b64encode(data).decode()


def finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def timestamp(microseconds: int) -> str | None:
    """In ISO 8601 and UTC. None for a time that no calendar has, as from a wrong unit."""
    try:
        return (_EPOCH + timedelta(microseconds=microseconds)).isoformat().replace("+00:00", "Z")
    except OverflowError:
        return None
