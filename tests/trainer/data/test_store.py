import sqlite3
from contextlib import closing

import numpy as np
import pytest
from pictures import CAPTION, card, encode

from memetag.models import extraction
from memetag.models.encoders.clip import Encoder
from memetag.models.ocr.networks import OcrNetworks
from memetag.models.ocr.reader import Ocr
from memetag.models.post import Content
from memetag.models.runtime.device import Runtime
from memetag.models.settings import RuntimeSettings
from memetag.trainer.data.store import FeatureStore
from memetag.trainer.settings import DEFAULT_ENCODER

CONTENT = Content(image=encode(card()))
VECTORS = np.linspace(-1, 1, 1024).astype("<f2")


@pytest.fixture
def features(tmp_path):
    """From a store as 0.1.0 wrote it, with its fingerprints for the OCR and the default encoder."""
    header = b'{"frames":[[0,"as read then",{"bda149fc94e5667a":[1,512]}]],"unexamined":[]}\n'
    with closing(sqlite3.connect(tmp_path / "features-v1.sqlite", isolation_level=None)) as old:
        old.execute(
            "CREATE TABLE features (content TEXT, ocr TEXT, value BLOB, PRIMARY KEY (content, ocr))"
        )
        row = (CONTENT.sha256, "cb9961b574fe9e61", header + VECTORS.tobytes())
        old.execute("INSERT INTO features VALUES (?, ?, ?)", row)
    runtime = Runtime.choose(RuntimeSettings(device="cpu"))
    ocr, encoder = Ocr(OcrNetworks.load(runtime)), Encoder.load(DEFAULT_ENCODER, runtime)
    return lambda **options: FeatureStore(tmp_path, ocr, **options).features(CONTENT, [encoder])


def test_training_takes_what_the_first_release_stored(features, monkeypatch):
    monkeypatch.delattr(extraction, "pictures")  # so nothing can be decoded
    [frame] = features(any_reading=True).frames
    [embedding] = frame.embeddings.values()
    assert frame.text == "as read then"
    assert np.array_equal(np.append(embedding.image, embedding.text), VECTORS)


def test_measuring_reads_afresh_and_that_reading_then_wins(features):
    assert features().text == CAPTION
    assert features(any_reading=True).text == CAPTION
