"""The SQLite file behind the feature store. Importing this loads no model."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from memetag.models.errors import SetupError

FILE = "features-v1.sqlite"
# A file from an earlier release gains the tables that it lacks, and keeps its rows.
_TABLES = (
    "features (content TEXT, ocr TEXT, value BLOB, PRIMARY KEY (content, ocr))",
    "descriptions (sha256 TEXT, model TEXT, value BLOB, PRIMARY KEY (sha256, model))",
    "thumbnails (original TEXT, sha256 TEXT, PRIMARY KEY (original, sha256))",
)


class Database:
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
            row: tuple[Any, ...] | None = connection.execute(statement, values).fetchone()
            return row

    @contextmanager
    def connect(self) -> Iterator[sqlite3.Connection]:
        with closing(sqlite3.connect(self.file, timeout=60, isolation_level=None)) as connection:
            yield connection


def forget(folder: Path, sha256: str) -> int:
    """Delete all that the store in this cache folder has of an image, and count the rows."""
    if not (folder / FILE).exists():
        return 0
    database = Database(folder)
    try:
        with database.connect() as connection:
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
        raise SetupError(f"Cannot delete from {database.file} ({error}): try again.") from error
    if busy:
        raise SetupError(f"{database.file} is in use, so traces remain in it: try again.")
    return rows
