"""How good a score or a policy is, with 95% intervals that stay honest on few rows."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel
from scipy.optimize import brentq
from scipy.stats import binom, binomtest, norm, rankdata
from sklearn.metrics import auc, roc_curve

from memetag.models.policy import Decision, Policy

_Flags = NDArray[np.bool_]
_Floats = NDArray[np.float64]

_RESAMPLES = 500
_BINS = 10
_DRAWS = 20_000
_TAILS = (0.025, 0.975)
_Z = float(norm.ppf(_TAILS[1]))
_FALSE_RATES = {"recall_at_1%": 0.01, "recall_at_5%": 0.05}
_ACTIONS = {"review": {"review"}, "block": {"block"}, "either": {"review", "block"}}


class Estimate(BaseModel):
    value: float
    low: float  # of the 95% interval
    high: float

    @classmethod
    def of(cls, value: float, *bounds: float) -> Self:
        """With the interval that spans the value and all of these bounds."""
        low, high = min(value, *bounds), max(value, *bounds)
        return cls(value=round(value, 4), low=round(low, 4), high=round(high, 4))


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
    # A bootstrap cannot draw an error that the rows lack, so on few rows its interval shrinks to a
    # point. Each interval spans the bootstrap's and one that is made for small samples.
    bounds = _small_sample_bounds(y, s, p)
    metrics = {
        name: Estimate.of(value, *bounds[name], *interval([draw[name] for draw in resampled]))
        for name, value in point_metrics(y, s, p).items()
    }
    return Measures(
        rows=len(y), positives=int(y.sum()), confusion=_confusion(y, p).tolist(), metrics=metrics
    )


def point_metrics(truth: _Flags, scores: _Floats, predicted: _Flags) -> dict[str, float]:
    (tn, fp), (fn, tp) = _confusion(truth, predicted).tolist()
    metrics = {name: count / rows for name, (count, rows) in _shares(tn, fp, fn, tp).items()}
    if tp + fn and tn + fp:
        false_rate, recall, _ = roc_curve(truth, scores, drop_intermediate=False)
        gaps = np.bincount(_bins(scores), scores - truth)
        metrics |= {
            "macro_f1": tp / (2 * tp + fp + fn) + tn / (2 * tn + fp + fn),
            "auroc": float(auc(false_rate, recall)),
            **{name: float(recall[false_rate <= at].max()) for name, at in _FALSE_RATES.items()},
            "calibration_error": float(abs(gaps).sum() / len(truth)),
        }
    return metrics


def _shares(tn: int, fp: int, fn: int, tp: int) -> dict[str, tuple[int, int]]:
    """The count and the rows of each share that has rows."""
    right, recall, false_rate = (tp + tn, tn + fp + fn + tp), (tp, tp + fn), (fp, tn + fp)
    shares = {"accuracy": right, "recall": recall, "false_positive_rate": false_rate}
    return {name: share for name, share in shares.items() if share[1]}


def share_interval(count: int, rows: int) -> tuple[float, float]:
    """Clopper and Pearson's exact interval."""
    low, high = binomtest(count, rows).proportion_ci()
    return round(float(low), 4), round(float(high), 4)


def share_draws(count: int, rows: int, rng: np.random.Generator) -> _Floats:
    """What the true share may be, from Jeffreys' prior."""
    return rng.beta(count + 0.5, rows - count + 0.5, _DRAWS)


def interval(draws: ArrayLike) -> tuple[float, float]:
    low, high = np.quantile(np.asarray(draws, float), _TAILS)
    return float(low), float(high)


def placements(truth: ArrayLike, scores: ArrayLike) -> list[_Floats]:
    """For each row, the share of the other class that it is ranked rightly against.

    The positives come first. The mean of either array is the AUROC (DeLong and others, 1988).
    """
    y, s = np.asarray(truth, bool), np.asarray(scores, float)
    ranks = rankdata(s)
    positives, negatives = ((ranks[c] - rankdata(s[c])) / (~c).sum() for c in (y, ~y))
    return [positives, 1 - negatives]


def paired_change(before: Sequence[ArrayLike], after: Sequence[ArrayLike]) -> Estimate:
    """How a mean changed on the same rows: one array for a share, or the two of `placements`.

    One row that went each way is added to each array (Bonett and Price's adjustment), so that a
    few rows that did not change do not pass for proof that nothing has.
    """
    changes = [np.subtract(new, old, dtype=float) for old, new in zip(before, after, strict=True)]
    padded = [np.append(change, [-1, 1]) for change in changes]
    centre = float(np.mean([rows.mean() for rows in padded]))
    reach = _Z * float(np.sqrt(sum(rows.var() / len(rows) for rows in padded)))
    return Estimate.of(float(changes[0].mean()), max(centre - reach, -1), min(centre + reach, 1))


class Action(BaseModel):
    harmful: int  # rows that it would have been taken on
    harmless: int
    recall: float
    recall_interval: tuple[float, float]
    false_positive_rate: float
    false_positive_rate_interval: tuple[float, float]
    per_10_000_posts: float  # at the prevalence
    precision: Estimate | None  # at the prevalence; None if the action was never taken


class Impact(BaseModel):
    """What a policy would have flagged, and how often rightly where harm is as rare as live."""

    review_thresholds: dict[str, float]
    block_thresholds: dict[str, float]
    harmful: int
    harmless: int
    prevalence: float
    actions: dict[str, Action]


def impact(
    outcomes: Sequence[tuple[bool, Decision]], policy: Policy, prevalence: float | None
) -> Impact | None:
    """From each row's harm label and decision. With no `prevalence`, the rows' own is used."""
    harmful = [decision for truth, decision in outcomes if truth]
    harmless = [decision for truth, decision in outcomes if not truth]
    if not (harmful and harmless):
        return None
    prevalence = prevalence or len(harmful) / len(outcomes)
    return Impact(
        review_thresholds=dict(policy.review),
        block_thresholds=dict(policy.block),
        harmful=len(harmful),
        harmless=len(harmless),
        prevalence=prevalence,
        actions={
            name: _action([d in taken for d in harmful], [d in taken for d in harmless], prevalence)
            for name, taken in _ACTIONS.items()
        },
    )


def _action(harmful: list[bool], harmless: list[bool], prevalence: float) -> Action:
    recall, false_rate = sum(harmful) / len(harmful), sum(harmless) / len(harmless)
    share = prevalence * recall + (1 - prevalence) * false_rate
    precision = None
    if share:
        # Jeffreys' interval for each rate. A bootstrap would call a precision of 1 certain when a
        # small set has no false positive, which is just where a rare harm makes it least so.
        rng = np.random.default_rng(0)
        right, wrong = (
            weight * share_draws(sum(rows), len(rows), rng)
            for weight, rows in ((prevalence, harmful), (1 - prevalence, harmless))
        )
        precision = Estimate.of(prevalence * recall / share, *interval(right / (right + wrong)))
    return Action(
        harmful=sum(harmful),
        harmless=sum(harmless),
        recall=round(recall, 4),
        recall_interval=share_interval(sum(harmful), len(harmful)),
        false_positive_rate=round(false_rate, 4),
        false_positive_rate_interval=share_interval(sum(harmless), len(harmless)),
        per_10_000_posts=round(10_000 * share, 1),
        precision=precision,
    )


def _small_sample_bounds(
    truth: _Flags, scores: _Floats, predicted: _Flags
) -> dict[str, tuple[float, ...]]:
    (tn, fp), (fn, tp) = _confusion(truth, predicted).tolist()
    positives, negatives = tp + fn, tn + fp
    shares = _shares(tn, fp, fn, tp)
    bounds: dict[str, tuple[float, ...]] = {name: share_interval(*s) for name, s in shares.items()}
    if not (positives and negatives):
        return bounds
    rng = np.random.default_rng(0)
    hits, alarms = (n * share_draws(k, n, rng) for k, n in ((tp, positives), (fp, negatives)))
    f1 = hits / (positives + hits + alarms)
    f1 += (negatives - alarms) / (2 * negatives - alarms + positives - hits)
    bins = _bins(scores)
    gaps = [
        abs(scores[rows].sum() - rows.sum() * share_draws(truth[rows].sum(), rows.sum(), rng))
        for rows in (bins == b for b in np.unique(bins))
    ]
    return bounds | {
        "macro_f1": interval(f1),
        "auroc": _auroc_bounds(float(placements(truth, scores)[0].mean()), positives, negatives),
        **{name: _recall_bounds(truth, scores, at) for name, at in _FALSE_RATES.items()},
        "calibration_error": interval(np.sum(gaps, axis=0) / len(truth)),
    }


def _auroc_bounds(auroc: float, positives: int, negatives: int) -> tuple[float, float]:
    """Newcombe's score interval, on Hanley and McNeil's variance. It has width even at 1."""
    pooled = (positives + negatives) / 2 - 1

    def lowest(seen: float) -> float:
        def excess(true: float) -> float:
            spread = 1 + pooled * ((1 - true) / (2 - true) + true / (1 + true))
            return seen - true - _Z * math.sqrt(true * (1 - true) * spread / positives / negatives)

        return float(brentq(excess, 0, min(seen, 1 - 1e-12))) if seen > 1e-12 else 0.0

    return lowest(auroc), 1 - lowest(1 - auroc)


def _recall_bounds(truth: _Flags, scores: _Floats, false_rate: float) -> tuple[float, ...]:
    """Few positives leave the recall in doubt, and few negatives the threshold."""
    positives, negatives = scores[truth], np.sort(scores[~truth])[::-1]
    thresholds = np.concatenate([[np.inf], negatives, [-np.inf]])
    fewest, most = binom.ppf(_TAILS, len(negatives), false_rate).astype(int)
    caught = int((positives > negatives[int(false_rate * len(negatives))]).sum())
    return (
        *share_interval(caught, len(positives)),
        float((positives > thresholds[fewest]).mean()),
        float((positives > thresholds[most + 1]).mean()),
    )


def _bins(scores: _Floats) -> NDArray[np.int64]:
    return np.minimum(scores * _BINS, _BINS - 1).astype(np.int64)


def _confusion(truth: _Flags, predicted: _Flags) -> NDArray[np.int64]:
    return np.bincount(2 * truth + predicted, minlength=4).reshape(2, 2)
