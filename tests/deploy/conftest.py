"""Each file's own tool, installed into the cache on first use."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from memetag.local.programs import from_conda_forge


@pytest.fixture(scope="session")
def deploy():
    return Path(__file__).parents[2] / "deploy"


@pytest.fixture(scope="session")
def prometheus(cache_dir):
    return from_conda_forge("prometheus", cache_dir) / "bin/prometheus"


@pytest.fixture(scope="session")
def kubectl(cache_dir):
    return _runner(from_conda_forge("kubernetes-client", cache_dir) / "bin/kubectl")


@pytest.fixture(scope="session")
def compose(cache_dir):
    return _runner(from_conda_forge("docker-compose", cache_dir) / "bin/docker-compose")


@pytest.fixture(scope="session")
def promtool(cache_dir):
    program = Path(shutil.which("promtool") or cache_dir / "servers" / "promtool")
    if not program.exists():
        _unpack_promtool(program)
    return _runner(program)


def _unpack_promtool(program):
    """conda-forge's Prometheus lacks it. With lists of its own, apt needs no root."""
    assert shutil.which("apt-get"), "Put promtool, from Prometheus's release, on PATH."
    program.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=program.parent) as folder:
        Path(folder, "lists/partial").mkdir(parents=True)
        own = [f"-oDir::State::Lists={folder}/lists", f"-oDir::Cache={folder}"]
        apt_get, apt_cache = (_runner(name, *own, cwd=folder) for name in ("apt-get", "apt-cache"))
        apt_get("update")
        # It has had a package of its own since Debian 13.
        apt_get("download", "promtool" if apt_cache("search", "-n", "^promtool$") else "prometheus")
        _runner("dpkg-deb")("--extract", *Path(folder).glob("*.deb"), folder)
        Path(folder, "usr/bin/promtool").rename(program)


def _runner(*command, cwd=None):
    def run(*arguments):
        result = subprocess.run([*command, *arguments], capture_output=True, text=True, cwd=cwd)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run
