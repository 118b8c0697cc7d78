"""Lists of PDQ hashes, as hash-sharing programmes and Meta's tools write them."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from memetag.models.bank.entry import MIN_QUALITY, Entry
from memetag.models.errors import DataError
from memetag.models.tables import SEPARATORS, Sheet, is_workbook, read_sheet, text_lines

_HASH = re.compile(r"(?<![0-9a-f])[0-9a-f]{64}(?![0-9a-f])")
_BROKEN_HASH = re.compile(r"[0-9a-f]{20}|(^|[,;\t|])\W*\d[.,]?\d*e\+\d\d")  # or Excel's number
_WORD = re.compile(r"""[^\s,;|:="'{}]+""")
_NUMBER = r"-?\d+(?:\.\d*)?(?:e[+-]?\d+)?"
# Meta's pdq-photo-hasher writes HASH,QUALITY,FILE, or hash=HASH,…,quality=QUALITY,….
_QUALITY_AFTER_HASH = re.compile(rf"""[0-9a-f]{{64}}[\s,;|"']+({_NUMBER})(?![^\s,;|"'])""")
_QUALITY_BY_NAME = re.compile(rf'quality[\w -]{{0,9}}"?\s*[=:]\s*"?({_NUMBER})(?![\w.])')

# Names of columns, and of the kinds of hash in a mixed list, such as ThreatExchange's HASH_PDQ.
_PDQ = re.compile(r"((hash|photo|image)_?)?pdq(_?(hash|hex))?")
_OTHER_KIND = re.compile(
    r"((hash|file|photo|image|video|url)_?)*"
    r"(sha[_-]?\d[\d_-]*|md5|blake\d\w*|tmk|vpdq|pdq_ocr|photodna|[adp]hash)(_?(hash|sum))?"
)
_ANY_HASH = re.compile(r"hash(_?value)?|(td_raw_)?indicator|signal")
_KIND = re.compile(r"(hash|signal|(td_)?indicator)_?type|algorithm")
_PDQ_QUALITY = re.compile(r"(pdq|hash)_?(hash_?)?quality.*")
_QUALITY = re.compile(r"(image_?)?quality.*")

_Row = tuple[str, bool]  # a hash, and whether its quality is enough to match


@dataclass(frozen=True)
class PdqList:
    hashes: list[str]
    too_plain: int  # left out, since their quality is under MIN_QUALITY
    other_kinds: int  # left out, since their rows say that they are SHA-256 or the like

    def entries(self, decided_at: datetime, moderator: str | None = None) -> Iterator[Entry]:
        for pdq in self.hashes:
            yield Entry(decision="block", decided_at=decided_at, moderator=moderator, pdq=pdq)


def read_pdq_list(path: Path) -> PdqList:
    """The whole list, or a DataError that names the line: half of a list is never imported."""
    hashes: dict[str, bool] = {}
    other_kinds = 0
    header: _Header | None = None
    for number, line in enumerate(_lines(path), 1):
        if line.lstrip().startswith("#") and _BROKEN_HASH.search(line):
            continue
        try:
            if not _BROKEN_HASH.search(line):  # a title, a comment, a header or an empty row
                header = _Header.of(line) or header
                continue
            row = header.read(line) if header else _read(line)
        except (ValueError, csv.Error) as error:
            raise DataError(f"{path}:{number}: {error}.") from None
        if row:
            pdq, is_usable = row
            hashes[pdq] = is_usable and hashes.get(pdq, True)
        else:
            other_kinds += 1
    if not hashes:
        hint = ", only other kinds" if other_kinds else ": put 64 hexadecimal digits on each line"
        raise DataError(f"{path} has no PDQ hashes{hint}.")
    usable = [pdq for pdq, is_usable in hashes.items() if is_usable]
    return PdqList(usable, too_plain=len(hashes) - len(usable), other_kinds=other_kinds)


def _lines(path: Path) -> list[str]:
    if is_workbook(path):
        return _tabbed(read_sheet(path, lambda rows: any(map(_BROKEN_HASH.search, _tabbed(rows)))))
    return [line.lower().rstrip("\r\n") for line in text_lines(path)]


def _tabbed(rows: Sheet) -> list[str]:
    return ["\t".join(re.sub(r'[\s"]+', " ", cell) for cell in row).lower() for row in rows]


@dataclass(frozen=True)
class _Header:
    separator: str
    names: list[str]

    @classmethod
    def of(cls, line: str) -> "_Header | None":
        if line.lstrip().startswith("#") and not re.match(f"#[{SEPARATORS}]", line):
            return None  # a comment, and not a column of row numbers
        for separator in sorted(SEPARATORS, key=line.count, reverse=True):
            names = list(map(_name, _cells(line, separator)))
            columns = [_PDQ, _ANY_HASH, _OTHER_KIND]
            columns += [_PDQ_QUALITY, _QUALITY] if len(names) > 1 else []
            if any(column.fullmatch(name) for column in columns for name in names):
                return cls(separator, names)
        return None

    def read(self, line: str) -> _Row | None:
        """None for another kind of hash."""
        cells = _cells(line, self.separator)
        pdq = self._cell(cells, _PDQ)
        if pdq is None:
            kind = self._cell(cells, _KIND)
            if (kind and not _PDQ.fullmatch(_name(kind))) or _is_other_kind(cells):
                return None
            pdq = self._cell(cells, _ANY_HASH)
        if pdq is None and any(map(_OTHER_KIND.fullmatch, self.names)):
            raise ValueError("the row has no `pdq` column")
        if len(self.names) == 1:  # a title, which says nothing of the rest of the line
            return _read(line)
        if pdq and _is_other_kind(_WORD.findall(pdq)):
            return None
        quality = self._cell(cells, _PDQ_QUALITY) or self._cell(cells, _QUALITY)
        return _only_hash(line if pdq is None else pdq), _is_usable(quality)

    def _cell(self, cells: list[str], column: re.Pattern[str]) -> str | None:
        found = [(n, c) for n, c in zip(self.names, cells, strict=False) if column.fullmatch(n)]
        filled = [(name, cell) for name, cell in found if cell]
        if len({cell for _, cell in filled}) > 1:
            names = " and ".join(f"`{name}`" for name, _ in filled)
            raise ValueError(f"the columns {names} differ; rename the one that is not meant")
        return (filled or found)[0][1] if found else None


def _name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell)


def _cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _read(line: str) -> _Row | None:
    """A line with no header above it. None for another kind of hash."""
    words = _WORD.findall(line)
    quality = _QUALITY_BY_NAME.search(line) or _QUALITY_AFTER_HASH.search(line)
    if quality and (first := _HASH.match(line.removeprefix("hash="))):
        # Meta's hasher goes on with a file's name, which may be anything.
        return first[0], _is_usable(quality[1])
    if _is_other_kind(words):
        return None
    if not quality:
        for cell in (cell.strip(' "') for cell in re.split(f"[{SEPARATORS}]", line)):
            if re.fullmatch(_NUMBER, cell) and float(cell) < MIN_QUALITY:
                raise ValueError(f"{cell} may be the quality; add a header that names the columns")
    return _only_hash(line), _is_usable(quality[1] if quality else None)


def _is_other_kind(words: list[str]) -> bool:
    names = list(map(_name, words))
    return any(map(_OTHER_KIND.fullmatch, names)) and not any(map(_PDQ.fullmatch, names))


def _only_hash(text: str) -> str:
    found: set[str] = set(_HASH.findall(text))
    if not found:
        raise ValueError("a PDQ hash is 64 hexadecimal digits, and the line has none")
    if len(found) > 1:
        raise ValueError("the line has several hashes; add a header that names one column `pdq`")
    return found.pop()


def _is_usable(quality: str | None) -> bool:
    if not quality:
        return True
    number = quality.replace(",", ".")
    if not re.fullmatch(_NUMBER, number) or float(number) not in range(101):
        raise ValueError(
            "the quality is not a whole number from 0 to 100; "
            "if this is not the quality, name the columns in a header"
        )
    return float(number) >= MIN_QUALITY
