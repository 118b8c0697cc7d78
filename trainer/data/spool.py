"""Images that came inside a data file, held on disk for as long as their examples live."""

import os
import tempfile
import threading
import weakref
from dataclasses import dataclass, field


class Spool:
    """Its file has no name, so even a run that is killed leaves no copy of an image behind."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the last example)
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def keep(self, data: bytes) -> "Spooled":
        with self._lock:
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(data)
        return Spooled(self, offset, len(data))

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)


@dataclass(frozen=True)
class Spooled:
    spool: Spool = field(repr=False)
    offset: int
    size: int

    def read(self) -> bytes:
        return self.spool.read(self.offset, self.size)
