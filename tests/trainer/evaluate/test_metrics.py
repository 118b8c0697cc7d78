import numpy as np
import pytest
from sklearn.metrics import f1_score, roc_auc_score

from memetag.trainer.evaluate.metrics import measure


def test_figures_agree_with_scikit_learn_and_lie_in_their_intervals():
    rng = np.random.default_rng(0)
    scores = rng.random(400).round(1)
    truth = rng.random(400) < scores
    metrics = measure(truth, scores, scores > 0.5).metrics
    assert metrics["auroc"].value == pytest.approx(roc_auc_score(truth, scores), abs=1e-4)
    expected = f1_score(truth, scores > 0.5, average="macro")
    assert metrics["macro_f1"].value == pytest.approx(expected, abs=1e-4)
    assert metrics["auroc"].low < metrics["auroc"].value < metrics["auroc"].high


def test_recall_at_a_false_positive_rate_and_calibration_error():
    truth = [False] * 100 + [True] * 4
    scores = [0.0] * 97 + [0.65] * 3 + [0.95, 0.65, 0.65, 0.0]
    metrics = measure(truth, scores, [False] * 104).metrics
    assert (metrics["recall_at_1%"].value, metrics["recall_at_5%"].value) == (0.25, 0.75)
    assert metrics["calibration_error"].value == pytest.approx((1 + 1.25 + 0.05) / 104, abs=1e-4)


def test_one_class_has_no_auroc():
    measures = measure([False] * 4, [0.1] * 4, [True, False, False, False])
    assert set(measures.metrics) == {"accuracy", "false_positive_rate"}
    assert measures.confusion == [[3, 1], [0, 0]]


def test_three_rows_prove_little():
    metrics = measure([False] * 3, [0.1] * 3, [False] * 3).metrics
    assert metrics["false_positive_rate"].high == pytest.approx(1 - 0.025 ** (1 / 3), abs=1e-4)


@pytest.mark.parametrize("scores", [[0.0, 0.0, 1.0], [1.0, 1.0, 0.0], [0.5, 0.5, 0.5]])
def test_no_interval_is_narrow_on_three_rows(scores):
    metrics = measure([False, False, True], scores, [s > 0.5 for s in scores]).metrics
    assert len(metrics) == 8
    for name, estimate in metrics.items():
        assert 0 <= estimate.low <= estimate.value <= estimate.high <= 1, name
        assert estimate.high - estimate.low > 0.3, name


def test_a_few_harmless_rows_cannot_place_a_threshold_at_one_per_cent():
    truth = [False] * 3 + [True] * 200
    assert measure(truth, np.array(truth, float), truth).metrics["recall_at_1%"].low == 0


def test_intervals_are_narrow_on_many_rows():
    truth = [False, True] * 500
    for name, estimate in measure(truth, np.array(truth, float), truth).metrics.items():
        assert estimate.high - estimate.low < 0.02, name
