"""A bundle: a folder with a manifest, weights and a model card. Nothing in it is a pickle."""

import hashlib
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from memetag.models.bundles.manifest import Manifest
from memetag.models.errors import BundleError, first_problem

DEFAULT = Path(__file__).parent.with_name("default")
MANIFEST, CARD = "manifest.json", "MODEL_CARD.md"
GATE, MEMETAG = "gate.safetensors", "memetag.safetensors"
HATE_SPEECH, HATE_SPEECH_TOKENIZER = "hate_speech.onnx", "hate_speech.tokenizer.json"


@dataclass(frozen=True, kw_only=True)
class Bundle:
    manifest: Manifest
    files: Mapping[str, bytes] = field(repr=False)

    @classmethod
    def of(cls, manifest: Manifest, files: Mapping[str, bytes]) -> Self:
        checksums = {name: hashlib.sha256(files[name]).hexdigest() for name in sorted(files)}
        return cls(manifest=manifest.model_copy(update={"checksums": checksums}), files=files)

    @classmethod
    def open(cls, folder: Path | None = None) -> Self:
        """Reads every file and checks it. No folder, or "default", is the bundle that ships."""
        if folder is None or (folder == Path("default") and not folder.exists()):
            folder = DEFAULT
        try:
            manifest = Manifest.model_validate_json((folder / MANIFEST).read_bytes())
            names = [GATE, MEMETAG]
            if manifest.hate_speech:
                names += [HATE_SPEECH, HATE_SPEECH_TOKENIZER]
            bundle = cls.of(manifest, {name: (folder / name).read_bytes() for name in names})
        except OSError as error:
            raise BundleError(
                f"{folder} is not a bundle ({error.filename}: {error.strerror}): "
                "give a folder that `memetag train` wrote."
            ) from error
        except ValidationError as error:
            raise BundleError(
                f"{folder / MANIFEST} is damaged or from a later memetag "
                f"({first_problem(error)}): copy it again, or upgrade."
            ) from error
        for name, checksum in bundle.manifest.checksums.items():
            if manifest.checksums.get(name) != checksum:
                raise BundleError(f"{folder / name} fails its checksum: copy the bundle again.")
        return bundle

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.manifest.model_dump_json().encode()).hexdigest()

    @property
    def name(self) -> str:
        return f"{self.manifest.name}-{self.digest[:6]}"

    def save(self, folder: Path, card: str) -> None:
        """Write it whole beside `folder`, then move it there, so no reader finds half of it."""
        check_destination(folder)
        folder = folder.resolve()
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".bundle-") as scratch:
            draft = Path(scratch, "new")
            draft.mkdir()
            for name, data in self.files.items():
                (draft / name).write_bytes(data)
            (draft / CARD).write_text(card, encoding="utf-8")
            manifest = self.manifest.model_dump_json(indent=2)
            (draft / MANIFEST).write_text(f"{manifest}\n", encoding="utf-8")
            if folder.exists():
                shutil.move(folder, Path(scratch, "old"))
            draft.rename(folder)


def check_destination(folder: Path) -> None:
    """Saving replaces the folder, so it may hold a bundle and nothing else."""
    own = {MANIFEST, CARD, GATE, MEMETAG, HATE_SPEECH, HATE_SPEECH_TOKENIZER}
    try:
        if folder.exists() and not {entry.name for entry in folder.iterdir()} <= own:
            raise BundleError(f"{folder} holds other files than a bundle's: choose a new folder.")
        folder.resolve().parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder.resolve().parent).close()
    except OSError as error:
        raise BundleError(f"Cannot write {folder} ({error.strerror}): choose another.") from error
