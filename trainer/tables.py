"""The rows of a CSV or JSON Lines file, under the column names that the trainer uses."""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from memetag.models.errors import DataError
from memetag.trainer.examples import slug

Row = dict[str, str]

_ALIASES = {
    "image": ("img", "image_name", "image_path", "file", "file_name", "filename", "path"),
    "text": ("sentence", "caption"),
    "harmful": ("hateful", "hate", "offensive", "label", "labels", "class"),
    "meme": ("is_meme",),
    "humour": ("humor",),
}
_IMAGE_FILE = re.compile(r"\.(png|jpe?g|gif|webp)$", re.IGNORECASE)
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 30  # lines


def is_table(path: Path) -> bool:
    return is_json_lines(path) or _suffix(path) in {".csv", ".tsv"}


def is_json_lines(path: Path) -> bool:
    return _suffix(path) in {".jsonl", ".ndjson"}


def read_lines(path: Path) -> Iterator[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
            yield from file
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text: save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"Cannot read {path}: {error}.") from error


def read_table(path: Path) -> Iterator[tuple[int, Row | DataError]]:
    """Each row that is not empty, with its line number. Empty cells are left out."""
    lines = list(read_lines(path))
    return _json_rows(lines) if is_json_lines(path) else _csv_rows(path, lines)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _json_rows(lines: list[str]) -> Iterator[tuple[int, Row | DataError]]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict):
            yield number, _row({name: _cell(value) for name, value in record.items()})
        else:
            yield number, DataError("not a JSON object")


def _cell(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return "" if value is None else str(value)


def _csv_rows(path: Path, lines: list[str]) -> Iterator[tuple[int, Row | DataError]]:
    start, separator = _header(path, lines)
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    number = start + 1
    try:
        header = next(reader)
        number = start + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                yield number, DataError(f"more cells than columns; quote text with {separator!r}")
            elif cells != header and (row := _row(dict(zip(header, cells, strict=False)))):
                yield number, row
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}:{number}: {error}; check its quotes.") from error


def _header(path: Path, lines: list[str]) -> tuple[int, str]:
    """The first line that names an input and a label, and the separator with which it does."""
    for start, line in enumerate(lines[:_HEADER_WITHIN]):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))
            names = _row(dict.fromkeys(cells, "x")).keys()
            if names & {"image", "text"} and names & {"harmful", "meme"}:
                return start, separator
    raise DataError(f"{path} has no header with an `image` or `text` column and a `label` column.")


def _row(cells: dict[str, str]) -> Row:
    row = {slug(name): value.strip() for name, value in cells.items()}
    for name, aliases in _ALIASES.items():
        if name not in row and (alias := next((a for a in aliases if a in row), None)):
            row[name] = row.pop(alias)
    if "image" not in row and _IMAGE_FILE.search(row.get("name", "")):  # PrideMM's column
        row["image"] = row["name"]
    return {name: value for name, value in row.items() if value}
