import sqlite3
from contextlib import closing

from memetag.trainer.data.database import FILE, forget

GONE, KEPT = "a" * 64, "a" * 63 + "b"


def test_an_image_leaves_no_trace_in_a_file_from_an_earlier_release(tmp_path):
    # It stays open, as in a running trainer, so that closing does not clear the log.
    with closing(sqlite3.connect(tmp_path / FILE, isolation_level=None)) as old:
        old.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA secure_delete = OFF;"
            "CREATE TABLE features (content TEXT, ocr TEXT, value BLOB,"
            " PRIMARY KEY (content, ocr));"
            "CREATE TABLE descriptions (sha256 TEXT, model TEXT, value BLOB,"
            " PRIMARY KEY (sha256, model))"
        )
        for table, *row in [
            ("features", GONE, "ocr", b"secret, since replaced" * 1000),
            ("features", GONE, "ocr", b"secret"),
            ("features", GONE, "later ocr", b"secret"),
            ("features", f"{GONE}-{KEPT}", "ocr", b"secret overlay"),
            ("descriptions", GONE, "vlm", b"secret scene"),
            ("features", KEPT, "ocr", b"other"),
            ("descriptions", KEPT, "vlm", b"other"),
        ]:
            old.execute(f"REPLACE INTO {table} VALUES (?, ?, ?)", row)
        assert forget(tmp_path, GONE) == 4
        for table in ("features", "descriptions"):
            assert [row[::2] for row in old.execute(f"SELECT * FROM {table}")] == [(KEPT, b"other")]
        stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert b"secret" not in stored
    assert GONE.encode() not in stored


def test_forgetting_makes_no_store(tmp_path):
    assert forget(tmp_path, GONE) == 0
    assert not list(tmp_path.iterdir())
