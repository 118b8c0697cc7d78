"""The worker's log."""

import json
import logging
import time
from datetime import UTC, datetime

from memetag.models.post import utc_milliseconds
from memetag.stream.settings import LogSettings

_QUIET_SECONDS = 30
_FIELDS = ("topic", "partition", "offset", "trace_id")


class _Seldom(logging.Filter):
    """Thins out what is marked `seldom`, and aiokafka, which complains ten times a second."""

    def __init__(self) -> None:
        super().__init__()
        self._next: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if not (record.name.startswith("aiokafka") or getattr(record, "seldom", False)):
            return True
        line, now = (record.pathname, record.lineno), time.monotonic()
        if now < self._next.get(line, 0):
            return False
        self._next[line] = now + _QUIET_SECONDS
        return True


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": utc_milliseconds(datetime.fromtimestamp(record.created, UTC)),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={value}" for name, value in _fields(record).items())
        return super().formatMessage(record) + fields


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return {name: value for name in _FIELDS if (value := getattr(record, name, None)) is not None}


def quieten() -> None:
    for handler in logging.getLogger().handlers:
        if not handler.filters:
            handler.addFilter(_Seldom())


def configure(settings: LogSettings) -> None:
    handler = logging.StreamHandler()
    text = _Text("%(asctime)s %(levelname)s %(name)s: %(message)s")
    handler.setFormatter(_Json() if settings.log_format == "json" else text)
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    quieten()
    logging.getLogger("memetag").setLevel(settings.log_level.upper())
    # The probe server would log the bytes of each malformed request.
    logging.getLogger("aiohttp").setLevel(logging.CRITICAL)
