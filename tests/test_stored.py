"""What release 0.2.0 wrote keeps its names and its verdicts. `stored/make.py` wrote the files."""

import base64
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from memetag.models.bank.bank import Bank
from memetag.models.bank.entry import Entry
from memetag.models.bundles.bundle import Bundle
from memetag.models.bundles.registry import Registry
from memetag.models.job import Job
from memetag.models.post import Content, Envelope

CURRENT, EARLIER = "tiny-80f5f6", "earlier-018ec8"


@pytest.mark.parametrize(
    ("name", "scores"), [(CURRENT, ["harmful", "hate_speech"]), (EARLIER, ["harmful"])]
)
def test_a_bundle_keeps_its_name_and_thresholds_even_when_copied(stored, tmp_path, name, scores):
    Bundle.open(stored / "registry" / "bundles" / name).save(tmp_path / "copy")
    bundle = Bundle.open(tmp_path / "copy")
    assert (bundle.name, bundle.manifest.thresholds) == (name, dict.fromkeys(scores, 0.6))


def test_a_registry_opens_and_rolls_back(stored, tmp_path):
    registry = Registry(shutil.copytree(stored / "registry", tmp_path / "registry"))
    assert registry.current().name == CURRENT
    assert registry.rollback() == registry.current().name == EARLIER


def bank_of(stored):
    bank = Bank()
    for record in (stored / "bank.jsonl").read_bytes().splitlines():
        bank.put(Entry.from_bytes(record))
    return bank


def test_bank_entries_are_written_again_byte_for_byte(stored):
    records = (stored / "bank.jsonl").read_bytes().splitlines()
    assert [entry.to_bytes() for entry in bank_of(stored)] == records


def with_vectors(features, encoders, stored):
    """CLIP in 8 bits differs a little between CPUs, so the heads get the vectors of that day."""
    if not stored:
        return features
    [frame], rows = features.frames, np.frombuffer(base64.b64decode(stored), "<f2").reshape(2, -1)
    vectors = {e.fingerprint: row[None] for e, row in zip(encoders, rows, strict=True)}
    assert all(frame.vectors[name][0] @ row[0] > 0.97 for name, row in vectors.items())
    return replace(features, frames=(replace(frame, vectors=vectors),))


def test_the_bundle_and_the_bank_give_the_same_verdicts(stored, stored_pipeline):
    bank, pipeline = bank_of(stored), stored_pipeline
    for row in map(json.loads, (stored / "verdicts.jsonl").read_text().splitlines()):
        then, words = row["verdict"], row["overlay_text"]
        post = Content(image=base64.b64decode(row["image_base64"]), overlay_text=words)
        [fresh] = pipeline.assess([Job(content=post)])
        features = with_vectors(fresh.features, pipeline.encoders("meme"), row["vectors"])
        found = pipeline.assess([Job(content=post, features=features)])[0].assessment
        match = bank.match(post.sha256, found, words)
        verdict = pipeline.judge.verdict(Envelope(id=then["id"]), post, found, match=match)
        now = verdict.model_dump(mode="json", include=set(then))
        for numbers in ("risk", "scores", "gate"):
            assert now.pop(numbers) == pytest.approx(then.pop(numbers), abs=2e-4)
        assert now == then
