import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

from memetag.cli.main import application
from memetag.models.assessment import Assessment
from memetag.models.bundles.bundle import GATE, Bundle
from memetag.models.bundles.registry import Registry
from memetag.models.errors import BundleError, DataError
from memetag.models.policy import Policy
from memetag.trainer.data.examples import Example
from memetag.trainer.evaluate.evaluation import Case
from memetag.trainer.evaluate.impact import impact
from memetag.trainer.evaluate.promotion import compare

POLICY = Policy(review={"harmful": 0.5}, block={"harmful": 0.9})
ROWS = {
    harmful: [
        Example(source="s", where=str(i), split="test", image=Path("x"), harmful=harmful)
        for i in range(1000)
    ]
    for harmful in (True, False)
}


def cases(harmful, harmless):
    """From the risks of the harmful rows and of the harmless ones."""
    rows = [*zip(ROWS[True], harmful, strict=False), *zip(ROWS[False], harmless, strict=False)]
    found = [(row, Assessment(text="x", scores={"harmful": r}, risk=r)) for row, r in rows]
    return [Case(row, None, a, *POLICY.decide(a)) for row, a in found]


def flagging(caught, false_flags, of, risk=0.6):
    harmless = [risk] * false_flags + [0.1] * (of - false_flags)
    return cases([0.95] * caught + [0.4] * (of - caught), harmless)


@pytest.mark.parametrize(
    ("current", "candidate", "objection"),
    [
        ((3, 0, 14), (0, 0, 14), "catches fewer harmful images (0 against 3), on too few rows"),
        ((3, 0, 100), (0, 0, 100), "catches fewer harmful images (0 against 3), on too few rows"),
        ((600, 0, 1000), (550, 0, 1000), "catches fewer harmful images (550 against 600)"),
        ((99, 10, 99), (99, 30, 99), "flags more harmless images (30 against 10)"),
        ((99, 9, 99), (99, 9, 99, 0.9), "blocks more harmless images (9 against 0)"),
    ],
)
def test_what_counts_against_a_candidate(current, candidate, objection):
    (comparison,) = compare(flagging(*current), flagging(*candidate))
    assert [o.removesuffix(" to tell that from chance") for o in comparison.objections] == [
        objection
    ]
    (reverse,) = compare(flagging(*candidate), flagging(*current))
    assert reverse.objections == []


def test_a_worse_ranking_is_refused_and_a_trifle_is_not():
    harmful, harmless = np.linspace(0.2, 0.4, 100), np.linspace(0.1, 0.3, 100)
    (worse,) = compare(cases(harmful, harmless), cases(harmful - 0.05, harmless))
    assert worse.objections == ["ranks images worse (0.7150 against 0.8725)"]
    (trifle,) = compare(cases(harmful, harmless), cases(harmful - 0.002, harmless))
    ranking = trifle.changes[0]
    assert 0 < ranking.current - ranking.candidate < 0.01
    assert ranking.current == pytest.approx(
        roc_auc_score([1] * 100 + [0] * 100, [*harmful, *harmless])
    )
    assert trifle.objections == []


def test_one_row_is_chance_and_a_small_set_is_called_small():
    (small,) = compare(flagging(14, 5, 26), flagging(13, 5, 26))
    assert (small.objections, "recall" in small.unsettled) == ([], True)
    (large,) = compare(flagging(600, 50, 1000), flagging(599, 51, 1000))
    assert (large.objections, large.unsettled) == ([], [])


def test_equally_good_bundles_mostly_pass():
    rng = np.random.default_rng(0)

    def one_of_two(shared):
        risks = 1 / (1 + np.exp(-(shared + rng.normal(0, 0.3, shared.shape))))
        return cases(*np.minimum(risks, 0.89))

    sets = (rng.normal([[0.5], [-1]], 1, (2, 300)) for _ in range(40))
    refused = [bool(compare(one_of_two(s), one_of_two(s))[0].objections) for s in sets]
    assert sum(refused) <= 4


def test_rows_of_one_kind_cannot_vouch_for_a_candidate():
    with pytest.raises(DataError, match="both harmful and harmless"):
        compare(cases([0.8, 0.4], []), cases([0.9, 0.9], []))


def test_precision_at_a_prevalence():
    harmful = [(True, d) for d in ["block"] * 20 + ["review"] * 60 + ["skip"] * 20]
    harmless = [(False, d) for d in ["review"] * 10 + ["allow"] * 90]
    actions = impact(harmful + harmless, POLICY, 0.01).actions
    # Of 10,000 posts, 80 of the 100 harmful and 990 of the 9,900 harmless.
    assert actions["either"].per_10_000_posts == 1070
    assert actions["either"].precision.value == round(80 / 1070, 4)
    # A hundred harmless rows cannot show that a block is never wrong.
    assert actions["block"].precision.value == 1
    assert actions["block"].precision.low < 0.1
    assert actions["block"].false_positive_rate_interval == (0, 0.0362)
    assert impact(harmful + harmless, POLICY, None).actions["either"].precision.value == 0.8889


def memetag(*arguments):
    words = list(map(str, arguments))
    return CliRunner().invoke(application(words), words, catch_exceptions=False)


@pytest.fixture
def texts(tmp_path):
    rows = ["those people are vermin and should be wiped out,1", "what a lovely picnic,0"]
    (tmp_path / "held-out.csv").write_text("\n".join(["text,label", *rows]))
    return tmp_path / "held-out.csv"


def test_a_worse_bundle_is_refused_until_forced_and_then_rolled_back(tmp_path, texts):
    shipped, registry = Bundle.open(), Registry(tmp_path / "registry")
    changes = {"name": "eager", "review_threshold": 0}
    eager = replace(shipped, manifest=shipped.manifest.model_copy(update=changes))
    eager.save(tmp_path / "eager", "")
    there = ("--registry", registry.root)

    refused = memetag("models", "promote", tmp_path / "eager", texts, *there)
    assert (refused.exit_code, registry.state().bundles) == (1, {})
    assert "flags more harmless texts (1 against 0), on too few rows" in refused.stderr
    assert "Too few texts to tell" in refused.stdout

    assert memetag("models", "promote", tmp_path / "eager", "--force", *there).exit_code == 0
    rows = [row.split() for row in memetag("models", "list", *there).stdout.splitlines()[1:]]
    assert {row[0]: row[-1] for row in rows} == {"current": eager.name, "previous": shipped.name}
    assert memetag("models", "rollback", *there).stdout == f"{shipped.name} is current.\n"

    # Its checksums hold, so only loading it can tell.
    Bundle.of(eager.manifest, {**eager.files, GATE: b"noise"}).save(tmp_path / "broken", "")
    with pytest.raises(BundleError):
        memetag("models", "promote", tmp_path / "broken", "--force", *there)
    assert registry.state().current == shipped.name


def test_texts_cannot_vouch_for_a_new_gate(tmp_path, texts):
    shipped = Bundle.open()
    weights = safetensors.torch.load(shipped.files[GATE])
    turned = safetensors.torch.save(weights | {"decision.weight": -weights["decision.weight"]})
    Bundle.of(shipped.manifest, {**shipped.files, GATE: turned}).save(tmp_path / "new", "")
    with pytest.raises(DataError, match="harmless images"):
        memetag("models", "promote", tmp_path / "new", texts, "--registry", tmp_path / "registry")


def test_eval_shows_a_policy_in_each_form(tmp_path, texts):
    (tmp_path / "policy.toml").write_text("[hate_speech]\nreview = 0\nblock = 0.3\n")
    flags = ("--policy", tmp_path / "policy.toml", "--prevalence", "2%", "--out", tmp_path)
    printed = memetag("eval", texts, *flags).stdout
    actions = json.loads((tmp_path / "eval.json").read_text())["policy"]["actions"]
    assert [actions[name]["per_10_000_posts"] for name in ("review", "block")] == [9800, 200]
    assert actions["either"]["precision"]["value"] == 0.02
    assert all("9800" in form for form in (printed, (tmp_path / "report.html").read_text()))
