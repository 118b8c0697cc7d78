"""The real pipeline with no real model: a stand-in for OCR, and two small detectors."""

from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from memetag.cli.main import application
from memetag.models.bundles.bundle import Bundle
from memetag.models.bundles.manifest import DetectorSpec, Score
from memetag.models.detectors import Detector, Finding
from memetag.models.encoders.encoder import PictureEncoder
from memetag.models.ocr.reader import Ocr


class Redness(Detector):
    """It needs no words."""

    kind = "test_redness"
    encoders = (
        PictureEncoder(
            fingerprint="mean colour", side=4, network=lambda xs: [x.mean((0, 1)) for x in xs]
        ),
    )

    def detect(self, frames, budget):
        colours = (frame.vectors["mean colour"][0].astype(np.float32) for frame in frames)
        return [Finding({"gore": float(red - green) / 20 - 3}) for red, green, _ in colours]


class Keyword(Detector):
    """Each score is high if the text holds its word."""

    kind = "test_keyword"

    def detect(self, frames, budget):
        words = self.spec.options.items()
        return [
            Finding({name: 3 if word in f.text else -3 for name, word in words}) for f in frames
        ]


@pytest.fixture
def readings(monkeypatch, tmp_path):
    """Stands in for OCR, which finds no words, and lists the pictures that it was given."""
    seen = []
    monkeypatch.setenv("MEMETAG_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(Ocr, "load", lambda _: Ocr(SimpleNamespace(fingerprint="none")))
    monkeypatch.setattr(Ocr, "read", lambda _, picture, *rest: seen.append(picture) or "")
    return seen


@pytest.fixture
def toy(readings, tmp_path):
    """Saves a bundle with the scores gore, violence and spam, and gives its folder."""

    def save(name, *, gore=0.5, words=0.5, violence="kill"):
        picture = DetectorSpec(
            name="red", kind=Redness.kind, needs="picture", scores={"gore": Score(threshold=gore)}
        )
        text = DetectorSpec(
            name="words",
            kind=Keyword.kind,
            needs="words",
            scores=dict.fromkeys(["violence", "spam"], Score(threshold=words)),
            options={"violence": violence, "spam": "buy"},
        )
        Bundle.of(name, [picture, text], {}).save(tmp_path / name)
        return tmp_path / name

    return save


@pytest.fixture
def colours(tmp_path):
    """Two pictures with no words, of which the red one is harmful."""
    for colour in ("red", "green"):
        Image.new("RGB", (64, 64), colour).save(tmp_path / f"{colour}.png")
    (tmp_path / "colours.csv").write_text("image,label\nred.png,1\ngreen.png,0\n")
    return tmp_path / "colours.csv"


@pytest.fixture
def cli(monkeypatch):
    monkeypatch.setattr("memetag.trainer.evaluate.metrics._RESAMPLES", 2)  # for speed

    def run(*arguments):
        words = list(map(str, arguments))
        return CliRunner().invoke(application(words), words, catch_exceptions=False)

    return run
