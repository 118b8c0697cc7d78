import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from memetag.cli.output import progress
from memetag.models.ocr.reader import Ocr
from memetag.models.pipeline import Pipeline
from memetag.models.settings import ModelSettings
from memetag.trainer.data.database import FILE, forget
from memetag.trainer.data.datasets import read_datasets
from memetag.trainer.data.samples import Sampler, content_of, shrunk


@pytest.fixture
def toy_pipeline(toy):
    return Pipeline.load(ModelSettings(model=toy("a"), device="cpu", threads=4))


def test_copies_and_later_runs_are_read_once(toy_pipeline, colours, readings, caplog):
    red, green = read_datasets([colours])
    copy = replace(red, image=shutil.copy(red.image, red.image.with_name("copy.png")))
    broken = replace(red, image=colours, where="the table")
    sampler = Sampler.load(toy_pipeline.runtime, progress)
    samples = sampler.encode("", [red, copy, broken, red, green], [])
    assert [sample.example for sample in samples] == [red, copy, red, green]
    assert "Left out the table" in caplog.text
    [(_, found)] = sampler.assess(toy_pipeline, [copy, broken])
    assert found.scores["gore"] > 0.9
    assert len(readings) == 2
    # Under the key that a worker gives Redis, and with the vector that the pipeline added.
    stored = sampler.store.features(content_of(red).key, toy_pipeline.features_fingerprint)
    assert list(stored.frames[0].vectors) == ["mean colour"]


def test_a_document_is_left_out_even_with_words(toy_pipeline, colours, tmp_path, caplog):
    red, _ = read_datasets([colours])
    (tmp_path / "a.pdf").write_bytes(b"%PDF-1.7\n")
    document = replace(red, image=tmp_path / "a.pdf", text="words", where="the document")
    sampler = Sampler.load(toy_pipeline.runtime, progress)
    assert [sample.example for sample in sampler.encode("", [document, red], [])] == [red]
    assert sampler.assess(toy_pipeline, [document]) == []  # from the store
    assert caplog.text.count("Left out the document: The file is not an image") == 2


@pytest.mark.parametrize("same_ocr", [False, True])
def test_a_store_of_the_last_release_opens_and_is_read_again(
    toy_pipeline, colours, monkeypatch, same_ocr
):
    red, _ = read_datasets([colours])
    sha256, folder = content_of(red).sha256, toy_pipeline.runtime.cache_dir
    ocr = toy_pipeline.features_fingerprint if same_ocr else "cb9961b574fe9e61"
    header = b'{"frames":[[0,"then",{"bda149fc94e5667a":[1,512]}]],"unexamined":[],"pdq":null}\n'
    folder.mkdir(exist_ok=True)
    with closing(sqlite3.connect(folder / FILE, isolation_level=None)) as old:
        old.executescript(
            "CREATE TABLE features (content TEXT, ocr TEXT, value BLOB,"
            " PRIMARY KEY (content, ocr));"
            "CREATE TABLE descriptions (sha256 TEXT, model TEXT, value BLOB,"
            " PRIMARY KEY (sha256, model))"
        )
        old.execute("INSERT INTO features VALUES (?, ?, ?)", (sha256, ocr, header + bytes(2048)))
        old.execute("INSERT INTO descriptions VALUES (?, 'seer', ?)", (sha256, b"a red wall"))
    monkeypatch.setattr(Ocr, "read", lambda *_: "now")
    sampler = Sampler.load(toy_pipeline.runtime, progress)
    assert sampler.encode("", [red], [])[0].features.text == "now"
    assert sampler.store.description(sha256, "seer") == "a red wall"


def test_forgetting_an_image_forgets_its_thumbnail(toy_pipeline, colours, monkeypatch):
    def thumbnail(example):
        return replace(content_of(example), image=shrunk(content_of(example), 32))

    monkeypatch.setattr(Ocr, "read", lambda *_: "secret")
    sampler, examples = Sampler.load(toy_pipeline.runtime, progress), read_datasets([colours])[:1]
    [sample] = sampler.encode("", examples, [])
    sampler.encode("", examples, [], thumbnail)
    assert forget(toy_pipeline.runtime.cache_dir, sample.sha256) == 2
    assert b"secret" not in sampler.store.file.read_bytes()
