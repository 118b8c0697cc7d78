import openpyxl
import pytest

from memetag.models.bank.lists import read_pdq_list
from memetag.models.errors import DataError

A, B = "a1" * 32, "b2" * 32


def listed(tmp_path, text, encoding="utf-8"):
    (tmp_path / "list").write_text(text, encoding=encoding)
    return read_pdq_list(tmp_path / "list")


@pytest.mark.parametrize(
    "text",
    [
        f"{A},90\n{B},10\n",
        f"{A};90;a.jpg\n{B};10;b.jpg\n",
        f'"{A}","90"\n"{B}","10"\n',
        f"{A}\t90.0\n{B}\t10.0\n",
        f"{A},9E+01\n{B},1E+01\n",
        f"{A} 90 a.jpg\n{B} 10 b.jpg\n",
        f"a.jpg, {A}, 90\nb.jpg, {B}, 10\n",
        f"pdq\n{A},90\n{B},10\n",
        f"PDQ Hash,Quality Score\n{A},90\n{B},10\n",
        f"Quality (0-100);Fingerprint\n90;{A}\n10;{B}\n",
        f"id,pdqQuality,pdqHash\n1,90,{A}\n2,10,{B}\n",
        f"{A},90,sha256\n{B},10\n{B},90\n",
    ],
)
def test_the_quality_is_kept(tmp_path, text):
    found = listed(tmp_path, text)
    assert (found.hashes, found.too_plain) == ([A], 1)


@pytest.mark.parametrize(
    "text",
    [
        f"indicator,type\n{A},HASH_PDQ\n{B},HASH_SHA256\n",
        f"hash,type\n{A},hate\n{B[:32]},MD5\n",
        f"signal_type,hash\npdq,{A}\nnew_kind,{B}\n",
        f"HASH_PDQ,{A}\nHASH_SHA256,{B}\n",
        f"pdq {A}\nSHA-256: {B}\n",
        f'{{"type": "HASH_PDQ", "hash": "{A}"}}\n{{"type": "HASH_SHA256", "hash": "{B}"}}',
    ],
)
def test_other_kinds_of_hash_are_left_out_and_counted(tmp_path, text):
    found = listed(tmp_path, text)
    assert (found.hashes, found.other_kinds) == ([A], 1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{A},a.jpg,10\n", ":1: 10 may be the quality"),
        (f"{A},7\n{B},4711\n", ":2: the quality is not"),
        (f"pdq,quality,quality\n{A},90,10\n", ":2: the columns `quality` and `quality` differ"),
        (f"pdq,PDQ Hash\n{A},{B}\n", ":2: the columns `pdq` and `pdq_hash` differ"),
        (f"File,SHA-256 hash\nx,{A}\n", ":2: the row has no `pdq` column"),
        (f"HASH_SHA256,{A}\n", "only other kinds"),
    ],
)
def test_an_ambiguous_list_names_the_cause(tmp_path, text, cause):
    with pytest.raises(DataError, match=cause):
        listed(tmp_path, text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_excels_text_files(tmp_path, encoding):
    text = f"pdq\tnote\tquality\n{A}\tcafé\t90\n{B}\t\t10\n"
    assert listed(tmp_path, text, encoding).hashes == [A]


def test_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Shared in March"])
    sheet = book.create_sheet("Hashes")
    for row in (["Note", "PDQ", "Quality"], ['"two\nlines', A, 90], [None, B, 10]):
        sheet.append(row)
    book.save(tmp_path / "list.xlsx")
    assert read_pdq_list(tmp_path / "list.xlsx").hashes == [A]
    sheet.append([None, float("1" * 64), 90])  # what Excel makes of a hash with no letters
    book.save(tmp_path / "list.xlsx")
    with pytest.raises(DataError, match=":4: a PDQ hash is 64"):
        read_pdq_list(tmp_path / "list.xlsx")
