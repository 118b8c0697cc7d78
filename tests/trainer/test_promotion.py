import json
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
from typer.testing import CliRunner

from memetag.cli.main import application
from memetag.models.assessment import Assessment
from memetag.models.bundle import GATE, Bundle
from memetag.models.errors import BundleError, DataError
from memetag.models.policy import Policy
from memetag.models.registry import Registry
from memetag.trainer.evaluation import Case
from memetag.trainer.examples import Example
from memetag.trainer.impact import impact
from memetag.trainer.promotion import compare

POLICY = Policy(review={"harmful": 0.5}, block={"harmful": 0.9})
ROWS = [
    Example(source="s", where=str(i), split="test", image=Path("x"), harmful=i < 2)
    for i in range(4)
]


def cases(*risks):
    found = [Assessment(text="words", scores={"harmful": risk}, risk=risk) for risk in risks]
    return [Case(row, None, a, *POLICY.decide(a)) for row, a in zip(ROWS, found, strict=False)]


@pytest.mark.parametrize(
    ("risks", "objections"),
    [
        ((0.8, 0.4, 0.6, 0.1), []),
        ((0.8, 0.7, 0.2, 0.1), []),
        ((0.8, 0.1, 0.6, 0.2), ["ranks images worse (AUROC 0.5000 against 0.7500)"]),
        ((0.8, 0.7, 0.6, 0.5), ["flags more harmless images (2 against 1)"]),
        ((1.0, 1.0, 0.9, 0.1), ["blocks more harmless images (1 against 0)"]),
    ],
)
def test_what_counts_against_a_candidate(risks, objections):
    (comparison,) = compare(cases(0.8, 0.4, 0.6, 0.1), cases(*risks))
    assert comparison.objections == objections


def test_rows_of_one_kind_cannot_vouch_for_a_candidate():
    with pytest.raises(DataError, match="both harmful and harmless"):
        compare(cases(0.8, 0.4), cases(0.9, 0.9))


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
    assert "flags more harmless texts (1 against 0)" in refused.stderr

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
