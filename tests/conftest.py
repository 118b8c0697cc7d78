"""A test is `slow` if it says so, or needs a fixture in SLOW. Every other test is `fast`."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from kafka_rig import Rig

from memetag.local import stack as local
from memetag.models.settings import CacheSettings, ModelSettings

SLOW = {"cache_dir", "run_memetag"}


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    for item in items:
        slow = item.get_closest_marker("slow") or SLOW.intersection(item.fixturenames)
        item.add_marker("slow" if slow else "fast")


@pytest.fixture(scope="session")
def cache_dir():
    """Servers, downloads and real models are kept here, so their fixtures all ask for it."""
    return CacheSettings().cache_dir


@pytest.fixture(scope="session")
def pipeline(cache_dir):
    """The bundle that ships, on the CPU."""
    from memetag.models.pipeline import Pipeline

    return Pipeline.load(ModelSettings(device="cpu", cache_dir=cache_dir))


@pytest.fixture(scope="session")
def stored():
    """What release 0.2.0 wrote."""
    return Path(__file__).parent / "stored"


@pytest.fixture(scope="session")
def stored_pipeline(stored, cache_dir):
    """A tiny bundle of format 1, with a gate, MemeTAG and an ONNX text model."""
    from memetag.models.pipeline import Pipeline

    settings = ModelSettings(registry=stored / "registry", device="cpu", cache_dir=cache_dir)
    return Pipeline.load(settings)


@pytest.fixture
def readings(monkeypatch, tmp_path):
    """Stands in for OCR, which finds no words, and lists the pictures that it was given."""
    from memetag.models.ocr.reader import Ocr

    seen = []
    monkeypatch.setenv("MEMETAG_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(Ocr, "load", lambda _: Ocr(SimpleNamespace(fingerprint="none")))
    monkeypatch.setattr(Ocr, "read", lambda _, picture, *rest: seen.append(picture) or "")
    return seen


@pytest.fixture(scope="session")
def stack(cache_dir):
    """One Apache Kafka and one Redis for every test that leaves them running."""
    with local.running(cache_dir) as running:
        yield running


@pytest.fixture(scope="session")
def stand_in():
    """The environment of a worker whose models start at once and fail on request."""
    return {"PYTHONPATH": str(Path(__file__).parent / "stream" / "stand_in")}


@pytest.fixture
def rig(stack, stand_in):
    with Rig(stack, environment=stand_in) as rig:
        yield rig


@pytest.fixture(scope="session")
def run_memetag():
    def run(*arguments, **environment):
        return subprocess.run(
            [sys.executable, "-P", "-m", "memetag", *map(str, arguments)],
            capture_output=True,
            text=True,
            env=os.environ | environment,
            timeout=590,
        )

    return run


@pytest.fixture(autouse=True)
def _unthinned_log(caplog):
    """A command that runs in this process puts its filter on pytest's handler, which is reused."""
    caplog.handler.filters.clear()
