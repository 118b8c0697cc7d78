from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from memetag.models.assessment import Assessment
from memetag.models.bundles.bundle import Bundle
from memetag.models.bundles.registry import Registry
from memetag.models.errors import BundleError, DataError
from memetag.models.judge import Judge
from memetag.models.policy import Policy
from memetag.trainer.data.examples import Example
from memetag.trainer.evaluate.evaluation import Judged
from memetag.trainer.evaluate.metrics import impact
from memetag.trainer.evaluate.promotion import compare

POLICY = Policy(review={"harmful": 0.5}, block={"harmful": 0.9})
JUDGE = Judge(model="m", policy=POLICY)
ROWS = {
    harmful: [
        Example(source="s", where=str(i), split="test", image=Path("x"), harmful=harmful)
        for i in range(1000)
    ]
    for harmful in (True, False)
}


def judged(harmful, harmless):
    """From the risks of the harmful rows and of the harmless ones."""
    rows = [*zip(ROWS[True], harmful, strict=False), *zip(ROWS[False], harmless, strict=False)]
    return [Judged(row, None, Assessment(scores={"harmful": r}), JUDGE) for row, r in rows]


def flagging(caught, false_flags, of, risk=0.6):
    harmless = [risk] * false_flags + [0.1] * (of - false_flags)
    return judged([0.95] * caught + [0.4] * (of - caught), harmless)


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
    (worse,) = compare(judged(harmful, harmless), judged(harmful - 0.05, harmless))
    assert worse.objections == ["ranks images worse (0.7150 against 0.8725)"]
    (trifle,) = compare(judged(harmful, harmless), judged(harmful - 0.002, harmless))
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
        return judged(*np.minimum(risks, 0.89))

    sets = (rng.normal([[0.5], [-1]], 1, (2, 300)) for _ in range(40))
    refused = [bool(compare(one_of_two(s), one_of_two(s))[0].objections) for s in sets]
    assert sum(refused) <= 4


def test_the_candidates_mistakes_are_listed_first():
    (comparison,) = compare(judged([0.1, 0.6, 0.6], []), judged([0.6, 0.1, 0.6], []))
    assert [(d["where"], d["candidate"]) for d in comparison.differences] == [
        ("1", "allow"),
        ("0", "review"),
    ]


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


@pytest.fixture
def texts(tmp_path):
    (tmp_path / "held-out.csv").write_text("text,label\nkill,1\nwhat a lovely picnic,0")
    return tmp_path / "held-out.csv"


@pytest.fixture
def registry(toy, tmp_path, monkeypatch):
    registry = Registry(tmp_path / "registry")
    registry.promote(registry.add(toy("first")), replacing=None)
    monkeypatch.setenv("MEMETAG_REGISTRY", str(registry.root))
    return registry


def test_a_worse_bundle_is_refused_until_forced_and_then_rolled_back(cli, toy, registry, texts):
    before, eager = registry.state(), toy("eager", words=0)
    refused = cli("models", "promote", eager, texts)
    assert (refused.exit_code, registry.state()) == (1, before)
    assert "flags more harmless texts (1 against 0), on too few rows" in refused.stderr
    assert "Too few texts to tell" in refused.stdout
    assert f"{texts}:3" in refused.stdout

    assert cli("models", "promote", eager, "--force").exit_code == 0
    rows = {row[0]: row[2:] for row in map(str.split, cli("models", "list").stdout.splitlines())}
    assert rows["current"] == ["gore=0.500,violence=0.000,spam=0.000", Bundle.open(eager).name]
    assert rows["previous"][-1] == before.current
    assert cli("models", "rollback").stdout == f"{before.current} is current.\n"


def test_a_bundle_that_does_not_load_cannot_be_forced(cli, registry, tmp_path):
    spec = registry.current().manifest.detectors[0].model_copy(update={"kind": "unheard_of"})
    Bundle.of("broken", [spec], {}).save(tmp_path / "broken")
    before = registry.state()
    with pytest.raises(BundleError, match="unheard_of"):
        cli("models", "promote", tmp_path / "broken", "--force")
    assert registry.state() == before


def test_texts_cannot_vouch_for_a_detector_of_pictures(cli, toy, registry, texts, colours):
    new = toy("new", gore=0.6)
    with pytest.raises(DataError, match="harmless images"):
        cli("models", "promote", new, texts)
    assert cli("models", "promote", new, colours).exit_code == 0
    assert registry.state().current == Bundle.open(new).name


def test_rows_of_one_kind_cannot_vouch_for_a_candidate(cli, toy, registry, texts):
    texts.write_text("text,label\nkill,1")
    with pytest.raises(DataError, match="both harmful and harmless rows"):
        cli("models", "promote", toy("new", words=0.6), texts)
