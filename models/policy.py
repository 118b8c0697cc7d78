"""From scores to a decision."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from memetag.models.assessment import Assessment

Decision = Literal["allow", "review", "block", "skip", "error"]


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Thresholds by score name. A score at its threshold counts as over it."""

    review: Mapping[str, float]
    block: Mapping[str, float]

    def decide(self, assessment: Assessment) -> tuple[Decision, list[str]]:
        """The decision and its reasons."""
        if reasons := _over(self.block, assessment.scores):
            return "block", reasons
        reasons = _over(self.review, assessment.scores)
        if assessment.unexamined:
            reasons.append("unexamined")
        if reasons:
            return "review", reasons
        if not assessment.text:
            return "skip", ["no_text"]
        return "allow", [] if assessment.is_meme else ["not_meme"]


def _over(thresholds: Mapping[str, float], scores: Mapping[str, float]) -> list[str]:
    return [name for name, limit in thresholds.items() if name in scores and scores[name] >= limit]
