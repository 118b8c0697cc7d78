"""Lists of PDQ hashes, as hash-sharing programmes and Meta's tools write them."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from memetag.models.bank_entry import MIN_QUALITY, Entry
from memetag.models.errors import DataError

_HASH = re.compile(r"(?<![0-9a-f])[0-9a-f]{64}(?![0-9a-f])")
_BROKEN_HASH = re.compile(r"[0-9a-f]{20}|^\W*\d[.,]?\d*e\+\d\d")  # or a spreadsheet's number
# Meta's pdq-photo-hasher writes HASH,QUALITY,FILE, or hash=HASH,…,quality=QUALITY,….
_QUALITY = re.compile(r'(?:^[0-9a-f]{64},(?=\d+,)|quality"?\s*[=:]\s*"?)(\d{1,3})\b')
_HASH_COLUMNS = ("pdq", "pdq_hash", "hash", "indicator")
_QUALITY_COLUMNS = ("pdq_quality", "quality")


@dataclass(frozen=True)
class PdqList:
    hashes: list[str]
    too_plain: int  # left out, since their quality is under MIN_QUALITY

    def entries(self, decided_at: datetime, moderator: str | None = None) -> Iterator[Entry]:
        for pdq in self.hashes:
            yield Entry(decision="block", decided_at=decided_at, moderator=moderator, pdq=pdq)


def read_pdq_list(path: Path) -> PdqList:
    """The whole list, or a DataError that names the line: half of a list is never imported."""
    try:
        lines = path.read_text(encoding="utf-8-sig").lower().splitlines()
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text: save it as UTF-8.") from None
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
    hashes: dict[str, bool] = {}
    header: _Header | None = None
    for number, line in enumerate(lines, 1):
        if line.lstrip().startswith("#"):
            continue
        try:
            if not _BROKEN_HASH.search(line):  # a title, a header or an empty row
                header = _Header.of(line) or header
                continue
            pdq, quality = header.read(line) if header else _read(line)
        except (ValueError, csv.Error) as error:
            raise DataError(f"{path}:{number}: {error}.") from None
        hashes[pdq] = quality is None or quality >= MIN_QUALITY
    if not hashes:
        raise DataError(f"{path} has no PDQ hashes: put 64 hexadecimal digits on each line.")
    usable = [pdq for pdq, is_usable in hashes.items() if is_usable]
    return PdqList(usable, too_plain=len(hashes) - len(usable))


@dataclass(frozen=True)
class _Header:
    separator: str
    names: list[str]

    @classmethod
    def of(cls, line: str) -> "_Header | None":
        for separator in ",;\t|":
            names = [re.sub(r"[\s-]+", "_", cell) for cell in _cells(line, separator)]
            if set(names) & {*_HASH_COLUMNS, "sha256"}:
                return cls(separator, names)
        return None

    def read(self, line: str) -> tuple[str, int | None]:
        row = dict(zip(self.names, _cells(line, self.separator), strict=False))
        pdq = next((row[name] for name in _HASH_COLUMNS if name in row), None)
        if pdq is None:
            raise ValueError("the row has no `pdq` column")
        quality = next((row[name] for name in _QUALITY_COLUMNS if row.get(name)), None)
        if quality and not (whole := re.fullmatch(r"(\d{1,3})([.,]0*)?", quality)):
            raise ValueError("the quality is not a whole number from 0 to 100")
        return _read(pdq)[0], int(whole[1]) if quality and whole else None


def _cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _read(line: str) -> tuple[str, int | None]:
    found = _HASH.findall(line)
    if not found:
        raise ValueError("a PDQ hash is 64 hexadecimal digits, and the line has none")
    quality = _QUALITY.search(line)
    from_hasher = quality and line.removeprefix("hash=").startswith(found[0])  # then comes a file
    if len(set(found)) > 1 and not from_hasher:
        raise ValueError("the line has several hashes; add a header that names one column `pdq`")
    return found[0], int(quality[1]) if quality else None
