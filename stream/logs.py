"""The worker's log."""

import logging
import time

_QUIET_SECONDS = 30


class _Seldom(logging.Filter):
    """With a broker down, aiokafka repeats each of its complaints ten times a second."""

    def __init__(self) -> None:
        super().__init__()
        self._next: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.name.startswith("aiokafka"):
            return True
        line, now = (record.pathname, record.lineno), time.monotonic()
        if now < self._next.get(line, 0):
            return False
        self._next[line] = now + _QUIET_SECONDS
        return True


def quieten() -> None:
    for handler in logging.getLogger().handlers:
        handler.addFilter(_Seldom())


def configure() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s", force=True)
    quieten()
    logging.getLogger("memetag").setLevel(logging.INFO)
    # The probe server would log the bytes of each malformed request.
    logging.getLogger("aiohttp").setLevel(logging.CRITICAL)
