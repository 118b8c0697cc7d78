"""Where the models run, and where their converted forms are kept."""

import hashlib
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from filelock import FileLock
from joblib import cpu_count

from memetag.models.errors import SetupError
from memetag.models.settings import RuntimeSettings

# Threads spend most of their time waiting for the card, and each one waiting fills a batch.
_THREADS_FOR_EACH_CORE_ON_A_GPU = 4
_CONTENTS = "contents.txt"


@dataclass(frozen=True, kw_only=True)
class Runtime:
    device: str
    threads: int
    cache_dir: Path
    batched: bool  # torch and batches across posts, rather than ONNX Runtime on each thread

    @classmethod
    def choose(cls, settings: RuntimeSettings) -> Self:
        gpu = settings.device != "cpu" and torch.cuda.is_available()
        if settings.device == "cuda" and not gpu:
            raise SetupError("torch sees no CUDA card: check the driver, or use --device cpu.")
        cores = cpu_count()  # within a container's quota
        return cls(
            device="cuda" if gpu else "cpu",
            threads=settings.threads or cores * (_THREADS_FOR_EACH_CORE_ON_A_GPU if gpu else 1),
            cache_dir=settings.cache_dir,
            batched=gpu,
        )

    @property
    def dtype(self) -> torch.dtype:
        return torch.float16 if self.device == "cuda" else torch.float32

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
                    build(folder)
                    (folder / _CONTENTS).write_text(_listing(folder))
        except OSError as error:
            raise SetupError(
                f"Cannot write to {folder.parent} ({error.strerror}): set --cache-dir."
            ) from error
        return folder


def _listing(folder: Path) -> str:
    files = sorted(file for file in folder.iterdir() if file.name != _CONTENTS)
    return "".join(f"{file.name} {file.stat().st_size}\n" for file in files)


def _is_whole(folder: Path) -> bool:
    """Not if a build was interrupted, or something has cleaned the cache by the age of files."""
    return (folder / _CONTENTS).is_file() and (folder / _CONTENTS).read_text() == _listing(folder)


def fingerprint(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()[:16]
