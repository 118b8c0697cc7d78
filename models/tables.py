"""Files that people keep in a spreadsheet, however it saved them."""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import ftfy
from ftfy.badness import is_bad
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from memetag.models.errors import DataError

SEPARATORS = ",;\t|"

Sheet = list[list[str]]

_NOT_WESTERN = re.compile(r"\x00|[^\x00-\x7f]{5}")
_RESAVE = 'save it as "CSV UTF-8" or as .xlsx'


def suffix(path: Path) -> str:
    """That of the file inside, if it is gzipped."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_workbook(path: Path) -> bool:
    return suffix(path) in {".xlsx", ".xlsm", ".xls", ".ods"}


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except (OSError, EOFError, zlib.error, CalamineError) as error:
        raise DataError(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or error}."
        ) from error


def text_lines(path: Path) -> list[str]:
    """The lines, with their ends, of a file in UTF-8, UTF-16 or Windows-1252."""
    with opened(path) as file:
        try:
            text, encoding = ftfy.guess_bytes(file.read())
        except UnicodeDecodeError:
            raise DataError(f"{path} is damaged UTF-16 text: {_RESAVE}.") from None
    lines = io.StringIO(text.removeprefix("\ufeff"), newline="").readlines()
    if not encoding.startswith("utf"):
        # Any bytes decode as Windows-1252, so Cyrillic or Japanese would pass as nonsense.
        for number, line in enumerate(lines, 1):
            if _NOT_WESTERN.search(line) or is_bad(line):
                raise DataError(f"{path}:{number} is not UTF-8, UTF-16 or Windows-1252: {_RESAVE}.")
    return lines


def read_sheet(path: Path, holds_data: Callable[[Sheet], object]) -> Sheet:
    """The rows of a workbook's one visible sheet that holds data, or none if no sheet does."""
    with opened(path) as file, CalamineWorkbook.from_filelike(file) as book:
        sheets = {
            sheet.name: book.get_sheet_by_name(sheet.name, load_merged_cells=False).to_python(
                skip_empty_area=False
            )
            for sheet in book.sheets_metadata
            if sheet.visible == SheetVisibleEnum.Visible
        }
    texts = {name: [list(map(_text, row)) for row in rows] for name, rows in sheets.items()}
    names = [name for name, rows in texts.items() if holds_data(rows)]
    if len(names) > 1:
        raise DataError(
            f"{path} has data in the sheets {' and '.join(map(repr, names))}: "
            "save each one that you want as a file of its own."
        )
    return texts[names[0]] if names else []


def _text(cell: object) -> str:
    """A number is written with the 15 digits that a spreadsheet shows."""
    return f"{cell:.15g}" if isinstance(cell, float) else str(cell)
