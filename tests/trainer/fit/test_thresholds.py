import pytest

from memetag.models.assessment import Assessment
from memetag.models.bundles.bundle import Bundle
from memetag.trainer.fit.thresholds import with_thresholds

HARMLESS = [Assessment(scores={"gore": i / 100, "violence": i / 200}) for i in range(100)]


def test_a_refresh_keeps_the_thresholds_of_the_scores_that_it_did_not_retrain(toy):
    base = Bundle.open(toy("base", gore=0.31, words=0.77))
    scores = with_thresholds(base, ["violence"], HARMLESS, 0.3).manifest.scores
    assert [scores[n] for n in ("gore", "spam")] == [
        base.manifest.scores[n] for n in ("gore", "spam")
    ]
    # Of the 30% that may be flagged, each of the three scores has a third.
    assert sum(a.scores["violence"] >= scores["violence"].threshold for a in HARMLESS) in (9, 10)
    assert scores["violence"].false_positive_rate == pytest.approx(0.1)


def test_tied_scores_do_not_flag_more_than_their_share(toy):
    tied = [Assessment(scores={"gore": 0.2})] * 10
    new = with_thresholds(Bundle.open(toy("base")), ["gore"], tied, 0.9)
    assert 0.2 < new.manifest.thresholds["gore"] < 0.21
