"""A bundle: a folder with a manifest, weights and a model card. Nothing in it is a pickle."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from memetag.models.bundles.format1 import Format1
from memetag.models.bundles.manifest import DetectorSpec, Manifest
from memetag.models.errors import BundleError, first_problem

DEFAULT = Path(__file__).parent.with_name("default")
MANIFEST, CARD = "manifest.json", "MODEL_CARD.md"


@dataclass(frozen=True, kw_only=True)
class Bundle:
    manifest: Manifest
    written: bytes = field(repr=False)  # the manifest's file, which is copied and never rewritten
    digest: str
    files: Mapping[str, bytes] = field(repr=False)

    @classmethod
    def of(
        cls,
        name: str,
        detectors: Sequence[DetectorSpec],
        files: Mapping[str, bytes],
        ordinary: Sequence[Mapping[str, float]] = (),
    ) -> Self:
        """A new bundle, with those of `files` that its detectors name."""
        files = {file: files[file] for file in _files_of(detectors)}
        checksums = {file: hashlib.sha256(data).hexdigest() for file, data in files.items()}
        manifest = Manifest(
            name=name, detectors=list(detectors), checksums=checksums, ordinary=ordinary
        )
        written = f"{manifest.model_dump_json(indent=2)}\n".encode()
        return cls(manifest=manifest, written=written, digest=_parse(written)[1], files=files)

    @classmethod
    def open(cls, folder: Path | None = None) -> Self:
        """Reads every file and checks it. No folder, or "default", is the bundle that ships."""
        if folder is None or (folder == Path("default") and not folder.exists()):
            folder = DEFAULT
        try:
            written = (folder / MANIFEST).read_bytes()
            manifest, digest = _parse(written)
            files = {name: (folder / name).read_bytes() for name in _files_of(manifest.detectors)}
        except OSError as error:
            raise BundleError(
                f"{folder} is not a bundle ({error.filename}: {error.strerror}): "
                "give a folder that `memetag train` wrote."
            ) from error
        except ValueError as error:
            problem = first_problem(error) if isinstance(error, ValidationError) else error
            raise BundleError(
                f"{folder / MANIFEST} is damaged or from a later memetag ({problem}): "
                "copy it again, or upgrade."
            ) from error
        for name, data in files.items():
            if manifest.checksums.get(name) != hashlib.sha256(data).hexdigest():
                raise BundleError(f"{folder / name} fails its checksum: copy the bundle again.")
        return cls(manifest=manifest, written=written, digest=digest, files=files)

    @property
    def name(self) -> str:
        return f"{self.manifest.name}-{self.digest[:6]}"

    def save(self, folder: Path, card: str = "") -> None:
        """Write it whole beside `folder`, then move it there, so no reader finds half of it."""
        check_destination(folder)
        folder = folder.resolve()
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".bundle-") as scratch:
            draft = Path(scratch, "new")
            draft.mkdir()
            for name, data in {**self.files, CARD: card.encode(), MANIFEST: self.written}.items():
                (draft / name).write_bytes(data)
            if folder.exists():
                shutil.move(folder, Path(scratch, "old"))
            draft.rename(folder)


def check_destination(folder: Path) -> None:
    """Saving replaces the folder, so it may hold a bundle and nothing else."""
    own = {MANIFEST, CARD}
    with suppress(OSError, ValueError):  # with no sound manifest, no other file is a bundle's
        own |= set(_files_of(_parse((folder / MANIFEST).read_bytes())[0].detectors))
    try:
        if folder.exists() and not {entry.name for entry in folder.iterdir()} <= own:
            raise BundleError(f"{folder} holds other files than a bundle's: choose a new folder.")
        folder.resolve().parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder.resolve().parent).close()
    except OSError as error:
        raise BundleError(f"Cannot write {folder} ({error.strerror}): choose another.") from error


def _parse(written: bytes) -> tuple[Manifest, str]:
    """The digest is of what the file says, so no new field of `Manifest` alters it."""
    document = json.loads(written)
    if isinstance(document, dict) and document.get("format_version", 1) == 1:
        old = Format1.model_validate(document)
        manifest, content = old.upgraded(), old.model_dump_json()
    else:
        manifest, content = Manifest.model_validate(document), json.dumps(document)
    return manifest, hashlib.sha256(content.encode()).hexdigest()


def _files_of(detectors: Sequence[DetectorSpec]) -> list[str]:
    return sorted({name for spec in detectors for name in spec.all_files})
