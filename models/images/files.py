"""Images on disk."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from memetag.models.errors import BadPost, SetupError
from memetag.models.post import MAX_IMAGE_BYTES, check_size

# Only for telling images from the notes and labels beside them. The bytes decide the format.
_NOT_IMAGES = frozenset(
    {".csv", ".tsv", ".json", ".jsonl", ".txt", ".md", ".xml", ".xmp", ".db", ".ini"}
)


def find_images(paths: Iterable[Path]) -> Iterator[Path]:
    """The files given, and those in the folders given, in name order. A wrong path fails now."""
    paths = list(paths)
    for path in paths:
        if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name too long)
            raise SetupError(f"{path_id(path)} does not exist: give an image or a folder of them.")
    return (file for path in paths for file in (_walk(path, set()) if path.is_dir() else [path]))


def _walk(folder: Path, above: set[Path]) -> Iterator[Path]:
    if folder.resolve() in above:  # a link back to a parent
        return
    try:
        entries = sorted(folder.iterdir())
    except OSError:
        yield folder  # so that it is reported as unreadable, like a file
        return
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from _walk(entry, above | {folder.resolve()})
        elif entry.suffix.lower() not in _NOT_IMAGES and (entry.is_file() or entry.is_symlink()):
            yield entry


def read_image(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            check_size(os.fstat(file.fileno()).st_size)
            return file.read(MAX_IMAGE_BYTES + 1)  # a pipe has no size to check
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise BadPost("unreadable_file", f"The file cannot be read: {cause}.") from error


def path_id(path: str | os.PathLike[str]) -> str:
    """The path as text that JSON can hold, whatever bytes are in its name."""
    return os.fsencode(path).decode(errors="backslashreplace")
