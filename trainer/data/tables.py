"""The rows of a table or JSON Lines file, under the column names that the trainer uses."""

import csv
import io
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from memetag.models.errors import DataError
from memetag.models.tables import (
    SEPARATORS,
    Sheet,
    is_workbook,
    opened,
    read_sheet,
    suffix,
    text_lines,
)
from memetag.trainer.data.examples import CATEGORIES, harm_in, slug, vote_in

Row = dict[str, str]
_Cells = list[tuple[str, str]]  # each with its column's name, which may come twice

_PICTURES = ("image", "img", "picture", "photo")
_FILES = ("name", "path", "file", "file_name", "file_path")
_AS_NAMED = ("overlay_text", "caption", "target", "stance", "split", "keywords", "source", "group")
_OTHER_HARMS = {"violence", "harassment"}
# The names of each column, the preferred one first.
_NAMES = {
    "image": (
        *("image", "img"),
        *(f"{picture}_{file}" for picture in _PICTURES for file in _FILES),
        *("file", "file_name", "path", "file_path"),
    ),
    "text": ("text", "sentence"),
    "harmful": ("label", "harmful", "hateful", "hate", "offensive", "labels", "class"),
    "meme": ("meme", "is_meme"),
    "humour": ("humour", "humor"),
    **{f"score_{n}": (f"score_{n}", n) for n in ("hate_speech", *_OTHER_HARMS)},
    **{name: (name,) for name in _AS_NAMED},
}
_COLUMNS = {
    spelling: (column, rank)
    for column, names in _NAMES.items()
    for rank, name in enumerate(names)
    for spelling in (name, name.replace("_", ""), name.replace("_name", "name"))
}
_HEADER_WITHIN = 30  # lines


def is_table(path: Path) -> bool:
    return is_json_lines(path) or suffix(path) in {".csv", ".tsv"}


def is_json_lines(path: Path) -> bool:
    return suffix(path) in {".jsonl", ".ndjson"}


def is_labelled_workbook(path: Path) -> bool:
    return is_workbook(path) and bool(read_sheet(path, _from_header))


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank, numbered. JSON Lines is UTF-8, and may not fit in memory."""
    try:
        with opened(path) as file:
            lines = enumerate(io.TextIOWrapper(file, encoding="utf-8-sig", newline=""), 1)
            yield from ((number, line) for number, line in lines if line.strip())
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text: save it as UTF-8.") from None


def read_table(path: Path) -> Iterator[tuple[int, Row | DataError]]:
    """Each row that is not empty, with its line number. Empty cells are left out."""
    rows = list(_json_rows(path) if is_json_lines(path) else _table_rows(path))
    columns = defaultdict(list)
    for name, value in (cell for _, cells in rows if isinstance(cells, list) for cell in cells):
        columns[name].append(value)
    unused = _not_labels(columns)
    # Beside other kinds of harm, `hate` is one of them: a threat with no hate is not harmless.
    renamed = {"hate": "hate_speech"} if _OTHER_HARMS & (columns.keys() - unused) else {}
    for number, cells in rows:
        if isinstance(cells, DataError):
            yield number, cells
        else:
            used = [(renamed.get(name, name), value) for name, value in cells if name not in unused]
            yield number, _row(used, f"{path}:{number}")


def _json_rows(path: Path) -> Iterator[tuple[int, _Cells | DataError]]:
    for number, line in read_lines(path):
        try:
            record = json.loads(line, object_pairs_hook=tuple)
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, tuple):
            yield number, _filled((slug(name), _cell(slug(name), value)) for name, value in record)
        else:
            yield number, DataError("not a JSON object")


def _cell(name: str, value: object) -> str:
    """An object comes as a tuple of its items."""
    if name == "images" and isinstance(value, list):
        return json.dumps([dict(each) if isinstance(each, tuple) else each for each in value])
    if name == "caption" and isinstance(value, tuple):  # in a verdict
        value = dict(value).get("text")
    if isinstance(value, list):
        return ",".join(map(str, value))
    return "" if value is None else str(value)


def _table_rows(path: Path) -> Iterator[tuple[int, _Cells | DataError]]:
    records = _from_header(read_sheet(path, _from_header)) if is_workbook(path) else [*_csv(path)]
    if not records:
        raise DataError(
            f"{path} has no header with an `image` or `text` column and a `label` column."
        )
    header = records[0][1]
    names = list(map(slug, header))
    for number, cells in records[1:]:
        if any(cell.strip() for cell in cells[len(header) :]):
            yield number, DataError("more cells than columns; quote text that holds the separator")
        elif cells != header and (filled := _filled(zip(names, cells, strict=False))):
            yield number, filled


def _from_header(rows: Sheet) -> list[tuple[int, list[str]]]:
    start = next((i for i, row in enumerate(rows[:_HEADER_WITHIN]) if _is_header(row)), len(rows))
    return list(enumerate(rows[start:], start + 1))


def _csv(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The records from the header on: the first line that names an input and a label."""
    lines = text_lines(path)
    for start, line in enumerate(lines[:_HEADER_WITHIN]):
        for separator in SEPARATORS:
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))
            if _is_header(cells):
                labels = [i for i, n in enumerate(cells) if is_label(_column(slug(n)))]
                return _records(path, lines, start, separator, labels)
    return iter(())


def _records(
    path: Path, lines: list[str], at: int, separator: str, labels: list[int]
) -> Iterator[tuple[int, list[str]]]:
    """Excel quotes the cells of a TSV as those of a CSV, and most other programs quote none."""
    while at < len(lines):
        rest = (lines[i] for i in range(at, len(lines)))
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            cells, taken = next(reader), reader.line_num
            if taken > 1 and _are_rows(lines[at : at + taken], separator, labels):
                raise csv.Error(
                    f"a quote joins lines {at + 1} to {at + taken}, which look like rows"
                )
        except csv.Error as error:
            if separator != "\t":
                raise DataError(f"{path}:{at + 1}: {error}; check its quotes.") from error
            cells, taken = lines[at].split(separator), 1
        yield at + 1, cells
        at += taken


def _are_rows(lines: list[str], separator: str, labels: list[int]) -> bool:
    """Whether two of these lines have a label of their own, both numbers or both words."""
    rows = [cells for line in lines if len(cells := line.split(separator)) > 1]
    for column in labels:
        found = [row[column].strip() for row in rows if column < len(row)]
        known = (label for label in found if vote_in(label) is not None or label in CATEGORIES)
        is_word = [label[0].isalpha() for label in known]
        if len(is_word) > len(set(is_word)):
            return True
    return False


def _is_header(cells: Sequence[str]) -> bool:
    columns = {_column(slug(name)) for name in cells}
    return bool(columns & {"image", "images", "text", "caption"} and any(map(is_label, columns)))


def is_label(column: str) -> bool:
    return column in ("harmful", "meme") or column.startswith("score_")


def _column(name: str) -> str:
    return _COLUMNS[name][0] if name in _COLUMNS else name


def _filled(cells: Iterable[tuple[str, str]]) -> _Cells:
    return [(name, value.strip()) for name, value in cells if value.strip()]


def _not_labels(columns: dict[str, list[str]]) -> set[str]:
    """Columns that are named as a label is but hold something else, beside one that holds it."""

    def mostly_not(read: Callable[[str], object], names: set[str]) -> set[str]:
        return {n for n in names if sum(read(v) is None for v in columns[n]) > len(columns[n]) / 2}

    harm = {name for name in columns if _column(name) == "harmful"}
    scores = {name for name in columns if harm and _column(name).startswith("score_")}
    if not columns.keys() >= {"decision", "risk"}:  # a scan's output holds the model's own scores
        scores = mostly_not(vote_in, scores)
    others = mostly_not(harm_in, harm)
    return scores | (others if others != harm else set())


def _row(cells: _Cells, where: str) -> Row:
    """Of several names for an input, the preferred one counts. Any other rivals must agree."""
    chosen: dict[str, tuple[str, str]] = {}
    for name, value in sorted(cells, key=lambda cell: _COLUMNS.get(cell[0], ("", 0))[1]):
        column = _column(name)
        first, kept = chosen.setdefault(column, (name, value))
        if kept == value or not (column in _NAMES or column.startswith(("label_", "score_"))):
            continue
        outranked = column in ("image", "text") and _COLUMNS[name] != _COLUMNS[first]
        same_label = column == "harmful" and harm_in(kept) == harm_in(value)
        if not (outranked or same_label):
            raise DataError(
                f"{where}: the columns `{first}` and `{name}` differ: "
                "rename the one that is not meant."
            )
    return {column: value for column, (_, value) in chosen.items()}
