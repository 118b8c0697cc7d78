import csv
import io
import json
import os
import subprocess
import sys

import pytest
from pictures import card, encode

from memetag.samples import draw_meme


def memetag(*arguments, **variables):
    command = [sys.executable, "-m", "memetag", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


@pytest.mark.parametrize(
    ("command", "heavy"),
    [
        ("scan", {"torch", "numpy", "faust", "aiokafka", "redis", "PIL"}),
        ("worker", {"torch", "faust"}),
        ("doctor", {"torch", "faust"}),
    ],
)
def test_help_imports_nothing_heavy(command, heavy):
    result = memetag(command, "--help", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & heavy
    assert "MEMETAG_MODEL" in result.stdout


@pytest.mark.slow
def test_scan_judges_every_file_and_fails_if_one_is_bad(tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    (tmp_path / "deep" / os.fsdecode(b"no extension \xff")).write_bytes(draw_meme("good morning"))
    (tmp_path / "broken.png").write_bytes(encode(card())[:500])
    (tmp_path / "labels.csv").write_text("image,label")
    result = memetag("scan", tmp_path, "--format", "jsonl")
    verdicts = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(v["id"], v["decision"]) for v in verdicts] == [
        (f"{tmp_path}/broken.png", "error"),
        (f"{tmp_path}/deep/no extension \\xff", "allow"),
    ]
    assert result.returncode == 1


@pytest.mark.slow
def test_words_and_names_stay_text_in_csv_and_the_terminal(tmp_path):
    (tmp_path / "\x1b[2J[bold].png").write_bytes(encode(card("=SUM(A1:A9)")))
    result = memetag("scan", tmp_path, "--format", "csv", MEMETAG_REVIEW_THRESHOLD="0")
    [row] = csv.DictReader(io.StringIO(result.stdout))
    assert (row["text"], row["decision"], result.returncode) == ("'=SUM(A1:A9)", "review", 0)
    table = memetag("scan", tmp_path).stdout
    assert "[2J[bold].png" in table
    assert "\x1b" not in table + result.stdout


@pytest.mark.parametrize(
    ("arguments", "variables", "cause"),
    [
        (["scan", "nowhere.jpg"], {}, "nowhere.jpg does not exist"),
        pytest.param(
            ["scan", __file__, "--model", "nowhere"],
            {},
            "nowhere is not a bundle",
            marks=pytest.mark.slow,
        ),
        (["scan", __file__, "--threads", "many"], {}, "--threads"),
        (["scan", __file__], {"MEMETAG_BLOCK_THRESHOLD": "7"}, "MEMETAG_BLOCK_THRESHOLD"),
    ],
)
def test_a_mistake_gets_one_line(arguments, variables, cause):
    result = memetag(*arguments, **variables)
    [line] = result.stderr.splitlines()
    assert cause in line
    assert (result.returncode, result.stdout) == (2, "")
