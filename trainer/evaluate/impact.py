"""What a policy would have flagged, and how often rightly where harm is as rare as it is live."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from memetag.models.policy import Decision, Policy
from memetag.trainer.evaluate.metrics import Estimate, interval, share_draws, share_interval

_ACTIONS = {"review": {"review"}, "block": {"block"}, "either": {"review", "block"}}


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
