"""How good a score is, with bootstrap intervals."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from sklearn.metrics import auc, roc_curve

_RESAMPLES = 500
_BINS = 10


class Estimate(BaseModel):
    value: float
    low: float  # of the 95% interval
    high: float


class Measures(BaseModel):
    rows: int
    positives: int
    confusion: list[list[int]]  # [truth][prediction], negative first
    metrics: dict[str, Estimate]  # those that need both classes are absent when there is one


def measure(truth: Sequence[bool], scores: Sequence[float], predicted: Sequence[bool]) -> Measures:
    y, s, p = np.array(truth, bool), np.array(scores), np.array(predicted, bool)
    rng = np.random.default_rng(0)
    # Each class is resampled by itself, so that no resample lacks one.
    classes = [np.flatnonzero(y == label) for label in np.unique(y)]
    draws = (np.concatenate([rng.choice(c, len(c)) for c in classes]) for _ in range(_RESAMPLES))
    resampled = [point_metrics(y[rows], s[rows], p[rows]) for rows in draws]
    metrics = {}
    for name, value in point_metrics(y, s, p).items():
        low, high = np.quantile([draw[name] for draw in resampled], [0.025, 0.975]).round(4)
        metrics[name] = Estimate(value=round(value, 4), low=low, high=high)
    return Measures(
        rows=len(y), positives=int(y.sum()), confusion=_confusion(y, p).tolist(), metrics=metrics
    )


def point_metrics(
    truth: NDArray[np.bool_], scores: NDArray[np.float64], predicted: NDArray[np.bool_]
) -> dict[str, float]:
    (tn, fp), (fn, tp) = _confusion(truth, predicted).tolist()
    metrics = {"accuracy": (tp + tn) / len(truth)}
    if tp + fn:
        metrics["recall"] = tp / (tp + fn)
    if tn + fp:
        metrics["false_positive_rate"] = fp / (tn + fp)
    if tp + fn and tn + fp:
        false_rate, recall, _ = roc_curve(truth, scores, drop_intermediate=False)
        bins = np.minimum((scores * _BINS).astype(int), _BINS - 1)
        metrics |= {
            "macro_f1": tp / (2 * tp + fp + fn) + tn / (2 * tn + fp + fn),
            "auroc": float(auc(false_rate, recall)),
            "recall_at_1%": float(recall[false_rate <= 0.01].max()),
            "recall_at_5%": float(recall[false_rate <= 0.05].max()),
            "calibration_error": float(abs(np.bincount(bins, scores - truth)).sum() / len(truth)),
        }
    return metrics


def _confusion(truth: NDArray[np.bool_], predicted: NDArray[np.bool_]) -> NDArray[np.int64]:
    return np.bincount(2 * truth + predicted, minlength=4).reshape(2, 2)
