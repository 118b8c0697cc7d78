"""Features in SQLite, under the same key as in Redis. Importing this loads no model."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from memetag.models.errors import SetupError
from memetag.models.features import Features

FILE = "features-v1.sqlite"
# A file from an earlier release gains the tables that it lacks, and keeps its rows.
_TABLES = (
    "features (content TEXT, ocr TEXT, value BLOB, PRIMARY KEY (content, ocr))",
    "descriptions (sha256 TEXT, model TEXT, value BLOB, PRIMARY KEY (sha256, model))",
    "thumbnails (original TEXT, sha256 TEXT, PRIMARY KEY (original, sha256))",
)


class FeatureStore:
    """Rows that another release or device read have another `ocr`, so they are not used."""

    def __init__(self, folder: Path) -> None:
        self.file = folder / FILE
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.execute("PRAGMA journal_mode = WAL")
            for table in _TABLES:
                self.execute(f"CREATE TABLE IF NOT EXISTS {table}")
        except (OSError, sqlite3.Error) as error:
            raise SetupError(f"Cannot open {self.file} ({error}): set --cache-dir.") from error

    def execute(self, statement: str, *values: str | bytes) -> tuple[Any, ...] | None:
        with self.connect() as connection:
            return next(connection.execute(statement, values), None)

    def connect(self) -> "closing[sqlite3.Connection]":
        return closing(sqlite3.connect(self.file, timeout=60, isolation_level=None))

    def features(self, key: str, ocr: str) -> Features | None:
        row = self.execute("SELECT value FROM features WHERE content = ? AND ocr = ?", key, ocr)
        with suppress(ValueError):  # a damaged row is read again, as in Redis
            return Features.from_bytes(row[0]) if row else None
        return None

    def keep_features(self, key: str, ocr: str, features: Features) -> None:
        self.execute("REPLACE INTO features VALUES (?, ?, ?)", key, ocr, features.to_bytes())

    def description(self, sha256: str, model: str) -> str | None:
        query = "SELECT value FROM descriptions WHERE sha256 = ? AND model = ?"
        row = self.execute(query, sha256, model)
        return row[0].decode() if row else None

    def keep_description(self, sha256: str, model: str, text: str) -> None:
        self.execute("REPLACE INTO descriptions VALUES (?, ?, ?)", sha256, model, text.encode())

    def note_thumbnail(self, original: str, sha256: str) -> None:
        """So that forgetting an image forgets what was made of it."""
        self.execute("INSERT OR IGNORE INTO thumbnails VALUES (?, ?)", original, sha256)


def forget(folder: Path, sha256: str) -> int:
    """Delete all that the store in this cache folder has of an image, and count the rows."""
    if not (folder / FILE).exists():
        return 0
    store = FeatureStore(folder)
    try:
        with store.connect() as connection:
            connection.execute("BEGIN IMMEDIATE")
            small = connection.execute("SELECT sha256 FROM thumbnails WHERE original = ?", [sha256])
            for image in [sha256, *(row[0] for row in small.fetchall())]:
                # With overlay_text, a key is the sha256, "-" and more; "." sorts next after "-".
                connection.execute(
                    "DELETE FROM features WHERE content >= ? AND content < ?", [image, f"{image}."]
                )
                connection.execute("DELETE FROM descriptions WHERE sha256 = ?", [image])
            rows = connection.total_changes
            connection.execute("DELETE FROM thumbnails WHERE ? IN (original, sha256)", [sha256])
            connection.execute("COMMIT")
            # Deleted and replaced rows linger in free pages and the log until both are rewritten.
            # That is done even for no rows, so that a second run finishes an interrupted one.
            connection.execute("VACUUM")
            busy, _, _ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    except sqlite3.Error as error:
        raise SetupError(f"Cannot delete from {store.file} ({error}): try again.") from error
    if busy:
        raise SetupError(f"{store.file} is in use, so traces remain in it: try again.")
    return rows
