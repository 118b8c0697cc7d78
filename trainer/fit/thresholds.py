"""Review thresholds, set for a stated share of ordinary memes."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
from scipy.special import logit

from memetag.models.assessment import Assessment
from memetag.models.bundles.bundle import Bundle
from memetag.models.bundles.manifest import Score
from memetag.models.policy import Policy

# A score for a rare kind of harm would otherwise fill its share with posts that it thinks harmless.
# By what a detector needs: those that see any words are calibrated on texts, where harm is common.
_LOWEST = {"words": 0.6, "picture": 0.1, "meme": 0.1}
SUREST = 1e-6  # scores are rounded to this


def with_thresholds(
    bundle: Bundle, scores: Collection[str], harmless: Sequence[Mapping[str, float]], rate: float
) -> Bundle:
    """Together, the bundle's scores flag at most `rate` of the harmless rows.

    Each of `scores` may flag as many as each other. The rest keep their thresholds, and if they
    alone flag more than their part of `rate`, the new ones still get theirs.
    """
    thresholds = bundle.manifest.thresholds
    lowest = {n: _LOWEST[spec.needs] for spec in bundle.manifest.detectors for n in spec.scores}
    new = [name for name in thresholds if name in scores]
    found = np.array([[row.get(name, 0.0) for name in thresholds] for row in harmless])
    highest = dict(zip(thresholds, -np.sort(-found, axis=0).T, strict=True))

    def flagging(count: int) -> dict[str, float]:
        return {
            n: min(1.0, max(lowest[n], round(float(highest[n][count]) + SUREST, 6))) for n in new
        }

    def share(count: int) -> float:
        return float((found >= list((thresholds | flagging(count)).values())).any(axis=1).mean())

    most = bisect_right(range(len(found)), rate, key=share) - 1
    chosen = flagging(max(most, int(rate * len(found) / len(thresholds))))

    def updated(name: str, score: Score) -> Score:
        if name not in chosen:
            return score
        flagged = round(float((highest[name] >= chosen[name]).mean()), 4)
        return score.model_copy(update={"threshold": chosen[name], "false_positive_rate": flagged})

    percentiles = _percentiles(harmless, Policy(review=thresholds | chosen, block={}))
    return _with_scores(bundle, updated, percentiles)


def _percentiles(rows: Sequence[Mapping[str, float]], policy: Policy) -> list[Mapping[str, float]]:
    """The row in the middle of each hundredth, by risk."""
    ranked = sorted(filter(None, rows), key=lambda row: policy.risk(Assessment(scores=row)) or 0)
    return [ranked[len(ranked) * (2 * n + 1) // 200] for n in range(100) if ranked]


def with_caption_calibrations(
    bundle: Bundle, harmless: Sequence[Mapping[str, float]], rate: float
) -> Bundle:
    """Each score is lowered for captions until it flags at most its part of `rate` of these.

    None is raised: a caption is one more chance of a false alarm for the same post.
    """
    count = int(rate * len(harmless) / len(bundle.manifest.scores))

    def updated(name: str, score: Score) -> Score:
        if name not in harmless[0]:
            return score
        passing = sorted(row[name] for row in harmless)[-count - 1] + SUREST
        wanted, own = logit(np.clip([passing, score.threshold], SUREST, 1 - SUREST))
        lowered = {"intercept": score.calibration.intercept - max(0.0, float(wanted - own))}
        return score.model_copy(update={"caption": score.calibration.model_copy(update=lowered)})

    return _with_scores(bundle, updated, bundle.manifest.ordinary)


def _with_scores(
    bundle: Bundle, updated: Callable[[str, Score], Score], ordinary: Sequence[Mapping[str, float]]
) -> Bundle:
    specs = [
        spec.model_copy(update={"scores": {n: updated(n, s) for n, s in spec.scores.items()}})
        for spec in bundle.manifest.detectors
    ]
    return Bundle.of(bundle.manifest.name, specs, bundle.files, ordinary)
