import csv
import io

import pytest

from memetag.cli.output import Format, VerdictWriter
from memetag.models.assessment import Assessment
from memetag.models.judge import Judge
from memetag.models.policy import Policy
from memetag.models.post import Envelope


def test_a_csv_keeps_its_columns_when_the_bundle_changes(capsys):
    with VerdictWriter(Format.csv) as writer:
        for scores in ({"gore": 0.1, "model": 0.2}, {"spam": 0.3}):
            judge = Judge(model="m", policy=Policy(review=dict.fromkeys(scores, 0.5), block={}))
            writer.write(judge.verdict(Envelope(id="1"), None, Assessment(scores=scores)))
    rows = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert [(row["gore"], row["model"], row["other_scores"]) for row in rows] == [
        ("0.1", "m", "model=0.2"),
        ("", "m", "spam=0.3"),
    ]


@pytest.fixture
def printed(capsys):
    def show(format, *, with_text=True):
        found = Assessment(
            text="Bonjour tout le monde. =la phrase\x1b[2J",
            language="fr",
            scores={"spam": 0.6, "violence": 0.9, "gore": 0.1},
            evidence={"spam": "Bonjour", "violence": "=la phrase\x1b[2J", "gore": "monde"},
        )
        policy = Policy(review=dict.fromkeys(found.scores, 0.5), block={})
        judge = Judge(model="m", policy=policy, with_text=with_text)
        VerdictWriter(format).write(judge.verdict(Envelope(id="1"), None, found))
        return capsys.readouterr().out

    return show


def test_the_table_shows_the_language_and_the_worst_sentence(printed):
    header, row = printed(Format.table).splitlines()
    assert row[header.index("LANG") :].startswith("fr ")
    assert row[header.index("TEXT") :] == "(violence) =la phrase [2J"
    assert printed(Format.table, with_text=False).endswith(" (violence)\n")


@pytest.mark.parametrize(
    ("with_text", "evidence"),
    [(True, "violence: =la phrase [2J | spam: Bonjour"), (False, "violence | spam")],
)
def test_a_csv_has_the_language_and_the_evidence(printed, with_text, evidence):
    [row] = csv.DictReader(io.StringIO(printed(Format.csv, with_text=with_text)))
    assert (row["language"], row["evidence"]) == ("fr", evidence)


def test_the_table_says_when_the_bank_decided(capsys):
    verdict = Judge(model="m", policy=Policy(review={}, block={})).verdict(
        Envelope(id="1"), None, Assessment(text="hello")
    )
    blocked = verdict.model_copy(update={"decision": "block", "reasons": ["bank_block"]})
    VerdictWriter(Format.table).write(blocked)
    assert capsys.readouterr().out.endswith(" (bank_block) hello\n")
