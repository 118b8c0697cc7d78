import json

import pytest

from memetag.models.bundles.bundle import Bundle
from memetag.models.errors import DataError
from memetag.trainer.evaluate.card import model_card


@pytest.fixture
def measured(cli, tmp_path):
    def run(*arguments):
        printed = cli("eval", *arguments, "--out", tmp_path / "out").stdout
        figures = json.loads((tmp_path / "out" / "eval.json").read_text())
        return printed, figures, (tmp_path / "out" / "report.html").read_text()

    return run


def write(file, *lines):
    file.write_text("\n".join(lines))
    return file


def test_a_detector_that_needs_no_words_is_measured_with_every_other_score(toy, colours, measured):
    printed, figures, page = measured(colours, "--model", toy("a"))
    assert figures["pipeline"]["colours"]["confusion"] == [[1, 0], [0, 1]]
    assert {name: rows["colours"]["confusion"] for name, rows in figures["scores"].items()} == {
        "gore": [[1, 0], [0, 1]],
        "violence": [[1, 0], [1, 0]],
        "spam": [[1, 0], [1, 0]],
    }
    assert "SCORE GORE" in printed
    assert "<h2>Score gore</h2>" in page


def test_a_score_is_measured_against_its_own_labels_where_there_are_some(toy, measured, tmp_path):
    rows = ["kill,violence", "hi,none", "hey,harmless", "ugly,harassment", "kill them,hate"]
    own = write(tmp_path / "own.csv", "text,label", *rows, "kill time,borderline")
    votes = write(tmp_path / "votes.csv", "text,violence", "kill,1", "kill it,0.5", "hi,0")
    plain = write(tmp_path / "plain.csv", "text,label", "kill,1", "buy,1", "hi,0")
    _, figures, _ = measured(own, votes, plain, "--model", toy("a"))
    assert {source: m["confusion"] for source, m in figures["scores"]["violence"].items()} == {
        "(all)": [[4, 1], [0, 2]],
        "own": [[3, 1], [0, 1]],  # whether the hate is violent is not known
        "votes": [[1, 0], [0, 1]],
        "plain (by harm)": [[1, 0], [1, 1]],
    }
    assert figures["texts"]["own"]["rows"] == 5  # what is borderline is not ranked
    assert figures["scores"]["gore"] == {}


def test_a_score_flags_a_row_that_another_blocks(toy, measured, tmp_path):
    texts = write(tmp_path / "t.csv", "text,label", "buy or we kill,1", "hi,0")
    policy = write(tmp_path / "policy.toml", "[spam]", "block = 0.9")
    _, figures, _ = measured(texts, "--model", toy("a"), "--policy", policy)
    assert figures["scores"]["violence"]["t"]["confusion"] == [[1, 0], [0, 1]]


def test_eval_shows_a_policy_in_each_form(toy, measured, tmp_path):
    texts = write(tmp_path / "t.csv", "text,label", "kill,1", "hi,0")
    policy = write(tmp_path / "policy.toml", "[violence]", "review = 0", "block = 0.3")
    flags = ("--model", toy("a"), "--policy", policy, "--prevalence", "2%")
    printed, figures, page = measured(texts, *flags)
    actions = figures["policy"]["actions"]
    assert [actions[name]["per_10_000_posts"] for name in ("review", "block")] == [9800, 200]
    assert actions["either"]["precision"]["value"] == 0.02
    assert all("9800" in form for form in (printed, page))


def test_against_shows_both_bundles_and_where_they_differ(toy, colours, measured, tmp_path):
    rows = ["<b>kill,1,<i>", "<b>hurt,1,<i>", "hi,0,<i>"]
    texts = write(tmp_path / "<u>.csv", "text,label,source", *rows)
    current, candidate = toy("current"), toy("new", gore=1, violence="hurt")
    printed, figures, page = measured(colours, texts, "--model", candidate, "--against", current)
    recalls = (e["pipeline"]["colours"]["metrics"]["recall"] for e in (figures, figures["against"]))
    assert [recall["value"] for recall in recalls] == [0, 1]
    assert [[list(d.values()) for d in c["differences"]] for c in figures["comparisons"]] == [
        [[f"{colours}:2", "harmful", "review", "allow"]],
        [
            [f"{texts}:2", "harmful", "review", "allow"],
            [f"{texts}:3", "harmful", "allow", "review"],
        ],
    ]
    for form in (printed, page):
        assert all(Bundle.open(folder).name in form for folder in (current, candidate))
        assert "Texts with another decision: 2" in form
    assert "&lt;b&gt;hurt" in page
    assert not any(tag in page for tag in ("<b>", "<i>", "<u>"))


def test_rows_that_no_detector_can_judge_are_an_error(toy, cli, tmp_path):
    Bundle.of("blind", Bundle.open(toy("a")).manifest.detectors[:1], {}).save(tmp_path / "b")
    with pytest.raises(DataError, match="no rows that the bundle can judge"):
        cli("eval", write(tmp_path / "t.csv", "text,label", "hi,0"), "--model", tmp_path / "b")


def test_the_card_follows_the_manifest(toy):
    base = Bundle.open(toy("base"))
    picture, words = base.manifest.detectors
    words = words.model_copy(update={"trained_on": {"a|<b>": 7}})
    card = model_card(Bundle.of("new", [picture, words], {}), base)
    assert all(f"\n| `{score}` |" in card for score in ("gore", "violence", "spam"))
    assert "a&#124;&lt;b&gt; (7)" in card
    assert card.endswith("data and terms. Unchanged: `red`.\n")
