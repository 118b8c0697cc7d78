"""Where the models run, and where their converted forms are kept."""

import ctypes
import hashlib
import logging
import os
import shutil
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from filelock import FileLock
from joblib import cpu_count

from memetag.models.errors import SetupError, needing_torch
from memetag.models.settings import RuntimeSettings

log = logging.getLogger(__name__)

# Threads spend most of their time waiting for the card, and each one waiting fills a batch.
_THREADS_FOR_EACH_CORE_ON_A_GPU = 4
_CONTENTS = "contents.txt"


@dataclass(frozen=True, kw_only=True)
class Runtime:
    device: str
    threads: int
    cache_dir: Path
    batched: bool  # torch and batches across posts, rather than ONNX Runtime on each thread
    half: bool = False  # whether those batches are in half precision
    processes: int = 1  # that share the host and the card, each with `threads`

    @classmethod
    def choose(cls, settings: RuntimeSettings) -> Self:
        """A card is taken on trust here. `proof.proven_runtime` checks it."""
        driver = settings.device != "cpu" and _has_a_driver()
        gpu = driver and _torch_sees_a_card()
        if settings.device == "cuda" and not gpu:
            with needing_torch("A card"):
                import_module("torch")
            raise SetupError("torch sees no CUDA card: check the driver, or use --device cpu.")
        if driver and not gpu:
            log.warning("Running on the CPU: NVIDIA's driver is here, but torch sees no card.")
        cores = cpu_count()  # within a container's quota
        return cls(
            device="cuda" if gpu else "cpu",
            threads=settings.threads or cores * (_THREADS_FOR_EACH_CORE_ON_A_GPU if gpu else 1),
            cache_dir=settings.cache_dir,
            batched=gpu,
            half=gpu,
        )

    def converted(self, name: str, build: Callable[[Path], None]) -> Path:
        """The cache's folder `name`, which `build` fills once, however many processes ask."""
        folder = self.cache_dir / "converted" / name
        if _is_whole(folder):
            return folder
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_name(f"{name}.lock")):
                if not _is_whole(folder):
                    shutil.rmtree(folder, ignore_errors=True)
                    folder.mkdir()
                    with needing_torch("Converting a model"):
                        build(folder)
                    (folder / _CONTENTS).write_bytes(_listing(folder))
        except OSError as error:
            raise SetupError(
                f"{folder} is missing or damaged, and cannot be written ({error.strerror}): "
                "set --cache-dir."
            ) from error
        return folder


def _has_a_driver() -> bool:
    """Asked first, since importing torch takes seconds."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _torch_sees_a_card() -> bool:
    if not find_spec("torch"):
        return False
    import torch

    return torch.cuda.is_available()


def _listing(folder: Path) -> bytes:
    files = sorted(file for file in folder.iterdir() if file.name != _CONTENTS)
    return os.fsencode("".join(f"{f.name} {f.stat().st_size} {_checksum(f):08x}\n" for f in files))


def _checksum(path: Path) -> int:
    """It is taken at every start and guards against accidents, so it is a fast one."""
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**18):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _is_whole(folder: Path) -> bool:
    """Not if a build was interrupted, or a file has since been lost or damaged."""
    try:
        return (folder / _CONTENTS).read_bytes() == _listing(folder)
    except OSError:  # which is also how it looks while another process builds it again
        return False


def fingerprint(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()[:16]
