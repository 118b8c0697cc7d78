import numpy as np
import pytest
from scipy.special import logit

from memetag.models.bundles.bundle import Bundle
from memetag.trainer.fit.thresholds import with_caption_calibrations, with_thresholds

NAMES = ("gore", "violence", "spam")
DRAWS = np.random.default_rng(0).random((1000, 3)).round(6)


def rows(scores):
    return [dict(zip(NAMES, row, strict=True)) for row in scores.tolist()]


@pytest.mark.parametrize("scores", [DRAWS, DRAWS[:, [0, 0, 0]]], ids=["unrelated", "alike"])
def test_the_scores_flag_the_stated_share_together_and_each_as_many(toy, scores):
    new = with_thresholds(Bundle.open(toy("base")), NAMES, rows(scores), 0.06).manifest.scores
    flags = scores >= [new[name].threshold for name in NAMES]
    assert 0.057 < flags.any(axis=1).mean() <= 0.06
    assert {score.false_positive_rate for score in new.values()} == set(flags.mean(axis=0))
    assert len(set(flags.sum(axis=0))) == 1


def test_scores_that_were_not_trained_keep_their_thresholds_and_leave_the_new_its_part(toy):
    base = Bundle.open(toy("base", gore=0.31, words=0.77))
    scores = with_thresholds(base, ["violence"], rows(DRAWS), 0.3).manifest.scores
    assert scores | {"violence": None} == base.manifest.scores | {"violence": None}
    assert scores["violence"].false_positive_rate == pytest.approx(0.1, abs=0.002)


def test_tied_scores_do_not_flag_more_than_their_share(toy):
    new = with_thresholds(Bundle.open(toy("base")), ["gore"], [{"gore": 0.8}] * 10, 0.9)
    assert 0.8 < new.manifest.thresholds["gore"] < 0.81


def test_a_score_does_not_fill_its_share_with_rows_that_it_finds_harmless(toy):
    new = with_thresholds(Bundle.open(toy("base")), NAMES, rows(DRAWS / 100), 0.3)
    assert {score.false_positive_rate for score in new.manifest.scores.values()} == {0}


def test_a_score_is_lowered_for_captions_to_its_part_of_the_share_and_never_raised(toy):
    base = Bundle.open(toy("base", words=0.6))
    typed = [{"violence": often, "spam": seldom / 10} for often, seldom, _ in DRAWS.tolist()]
    scores = with_caption_calibrations(base, typed, 0.06).manifest.scores
    flagged = [scores["violence"].of(m, caption=True) >= 0.6 for m in logit(DRAWS[:, 0])]
    assert sum(flagged) == 20
    assert scores["violence"].of(1.0) == base.manifest.scores["violence"].of(1.0)
    assert scores["spam"].caption == scores["spam"].calibration
    assert scores["gore"].caption is None


def test_the_manifest_keeps_a_row_for_each_percentile_of_risk(toy):
    harmless = [{"gore": n / 1000} for n in reversed(range(1000))] + [{}] * 50
    new = with_thresholds(Bundle.open(toy("base")), ["gore"], harmless, 0.03)
    assert new.manifest.ordinary == [{"gore": n / 1000} for n in range(5, 1000, 10)]
