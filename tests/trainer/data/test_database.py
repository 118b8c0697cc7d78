import sqlite3
from contextlib import closing, nullcontext

from pictures import card, encode

from memetag.models.features import Features, Frame
from memetag.trainer.data import store
from memetag.trainer.data.database import FILE, forget
from memetag.trainer.data.examples import Example
from memetag.trainer.data.samples import Sampler
from memetag.trainer.fit.gate import thumbnails

GONE, KEPT = "a" * 64, "a" * 63 + "b"


def test_an_image_leaves_no_trace_in_a_file_from_the_first_release(tmp_path):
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


def test_its_thumbnail_goes_with_it(tmp_path, monkeypatch):
    class Ocr:
        fingerprint = "ocr"

    read = Features(frames=(Frame(index=0, text="secret", embeddings={}),))
    monkeypatch.setattr(store, "extract", lambda *_: read)
    monkeypatch.setattr(store, "with_embeddings", lambda features, *_: features)
    sampler = Sampler(
        store=store.FeatureStore(tmp_path, Ocr()),
        threads=1,
        progress=lambda *_: nullcontext(lambda: None),
    )
    (tmp_path / "a.png").write_bytes(encode(card()))
    example = Example(source="s", where="a", split=None, image=tmp_path / "a.png", meme=False)
    samples = sampler.encode("", [example], [None])
    assert thumbnails(samples, None, sampler)
    assert forget(tmp_path, samples[0].sha256) == 2
    assert b"secret" not in (tmp_path / FILE).read_bytes()


def test_forgetting_makes_no_store(tmp_path):
    assert forget(tmp_path, GONE) == 0
    assert not list(tmp_path.iterdir())
