"""Finds Java, Redis and Kafka's jars, and installs into the cache what the machine lacks."""

import asyncio
import logging
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from importlib.resources import as_file, files
from pathlib import Path

from filelock import FileLock

from memetag.models.errors import SetupError

KAFKA_VERSION = "4.3.1"
JAVA_VERSION = 17  # the oldest that Kafka 4 runs on

log = logging.getLogger(__name__)


def redis_server(cache: Path) -> Path:
    return _on_path("redis-server") or from_conda_forge("redis-server", cache) / "bin/redis-server"


def java(cache: Path) -> Path:
    found = _on_path("java")
    if found and _java_version(found) >= JAVA_VERSION:
        return found
    return from_conda_forge("openjdk=21", cache) / "lib/jvm/bin/java"


def kafka_jars(cache: Path) -> Path:
    """A folder that holds Apache Kafka and all that it depends on."""

    def download(folder: Path) -> None:
        maven = _on_path("mvn") or from_conda_forge("maven", cache) / "bin/mvn"
        log.info("Downloading Apache Kafka %s from Maven Central into %s", KAFKA_VERSION, folder)
        # Maven prefers JAVA_HOME, which may name a Java that is gone or too old.
        environment = {name: value for name, value in os.environ.items() if name != "JAVA_HOME"}
        environment["PATH"] = f"{java(cache).parent}{os.pathsep}{os.environ.get('PATH', '')}"
        with tempfile.TemporaryDirectory() as work, as_file(files(__package__) / "pom.xml") as pom:
            shutil.copy(pom, work)
            command: list[str | Path] = [
                maven,
                "--batch-mode",
                "dependency:copy-dependencies",
                f"-Dkafka.version={KAFKA_VERSION}",
                f"-DoutputDirectory={folder}",
            ]
            _run_maven(command, Path(work), environment)

    return _once(cache, f"kafka-{KAFKA_VERSION}", download)


def _run_maven(command: list[str | Path], work: Path, environment: dict[str, str]) -> None:
    errors, downloads = [], 0
    with subprocess.Popen(
        command,
        cwd=work,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as maven:
        for line in maven.stdout or ():
            if "Downloaded from" in line and ".jar" in line:
                downloads += 1
                if downloads % 20 == 0:
                    log.info("  %d jars so far", downloads)
            elif "[INFO]" not in line and "[WARNING]" not in line:
                errors.append(line.strip())
    if maven.returncode:
        cause = errors[0][:300] if errors else f"status {maven.returncode}"
        raise SetupError(
            f"Maven could not download Kafka ({cause}): check the network. A proxy or mirror goes "
            "in Maven's settings.xml, and its trust store in MAVEN_OPTS."
        )


def from_conda_forge(spec: str, cache: Path) -> Path:
    name = spec.partition("=")[0]

    async def install(prefix: Path) -> None:
        import rattler

        log.info("No usable %s on PATH: installing it from conda-forge into %s", name, prefix)
        downloads = prefix.parent / "downloads"
        try:
            records = await rattler.solve(
                ["conda-forge"],
                [spec],
                gateway=rattler.Gateway(cache_dir=downloads),
                virtual_packages=rattler.VirtualPackage.detect(),
            )
            await rattler.install(records, prefix, cache_dir=downloads)
        except Exception as error:  # rattler's errors share no other base
            cause = " ".join(str(error).split())[:300]
            raise SetupError(
                f"Could not install {name} from conda-forge ({cause}): check the network, or "
                "install it yourself and put it on PATH."
            ) from error

    return _once(cache, name, lambda prefix: asyncio.run(install(prefix)))


def _once(cache: Path, name: str, build: Callable[[Path], None]) -> Path:
    """Build a folder unless an earlier run finished it. Conda's cannot be moved into place."""
    folder = cache.absolute() / "servers" / name
    finished = folder / ".finished"
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.parent / f"{name}.lock"):
            if not finished.exists():
                shutil.rmtree(folder, ignore_errors=True)
                build(folder)
                finished.touch()
    except OSError as error:
        raise SetupError(
            f"Cannot install into {folder} ({error.strerror}): choose another --cache-dir."
        ) from error
    return folder


def _on_path(program: str) -> Path | None:
    found = shutil.which(program)
    return Path(found).absolute() if found else None


def _java_version(program: Path) -> int:
    """0 for one that does not run, like the stub that macOS ships."""
    answer = subprocess.run([program, "-version"], capture_output=True, text=True, check=False)
    version = re.search(r'version "(\d+)', answer.stderr)
    return int(version[1]) if version else 0
