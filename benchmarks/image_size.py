"""What the CPU image adds to its base, summed from this environment's files. It needs no Docker.

python benchmarks/image_size.py
"""

import subprocess
import sys
from collections.abc import Iterable
from importlib.metadata import Distribution, distribution
from pathlib import Path
from unittest.mock import patch

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


def installed() -> dict[str, Distribution]:
    """The packages that pip puts into the CPU image, by name, as this environment has them."""
    listed = subprocess.check_output([sys.executable, ROOT / "deploy/requirements.py", "cpu"])
    wanted = {Requirement(line) for line in listed.decode().splitlines()}
    waiting, found = list(wanted), {}
    while waiting:
        requirement = waiting.pop()
        package = distribution(requirement.name)
        found[package.name] = package
        extras = [{"extra": extra} for extra in ["", *requirement.extras]]
        for each in set(map(Requirement, package.requires or [])) - wanted:
            if not each.marker or any(map(each.marker.evaluate, extras)):
                wanted.add(each)
                waiting.append(each)
    return found


def converted() -> set[Path]:
    """The folders that the default bundle loads."""
    from memetag.models.pipeline import Pipeline
    from memetag.models.runtime.device import Runtime
    from memetag.models.settings import ModelSettings

    settings = ModelSettings(device="cpu")
    with patch.object(Runtime, "converted", autospec=True, side_effect=Runtime.converted) as asked:
        Pipeline.load(settings)
    return {settings.cache_dir / "converted" / call.args[1] for call in asked.call_args_list}


def megabytes(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.is_file()) // 10**6


def main() -> None:
    packages = [*installed().values(), distribution("pip"), distribution("setuptools")]
    ours = (f for name in ("app", "models", "stream", "trainer") for f in (ROOT / name).rglob("*"))
    parts = {
        "packages": megabytes(Path(str(f.locate())) for p in packages for f in p.files or []),
        "memetag and its wheel": 2 * megabytes(ours),
        "converted models": megabytes(f for folder in converted() for f in folder.iterdir()),
    }
    for name, size in (parts | {"in all, without the base image": sum(parts.values())}).items():
        print(f"{name}: {size:,} MB")


if __name__ == "__main__":
    main()
