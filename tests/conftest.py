import os
import subprocess
import sys
from pathlib import Path

import pytest
from kafka_rig import Rig

from memetag.local import stack as local
from memetag.models.settings import CacheSettings


@pytest.fixture(scope="session")
def cache_dir():
    return CacheSettings().cache_dir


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
