import csv
import io

from memetag.cli.output import Format, VerdictWriter
from memetag.models.assessment import Assessment
from memetag.models.policy import Policy
from memetag.models.post import Envelope
from memetag.models.verdict import Judge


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
