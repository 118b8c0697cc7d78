"""Review thresholds, set for a stated share of harmless posts."""

from collections.abc import Collection, Sequence

from memetag.models.assessment import Assessment
from memetag.models.bundles.bundle import Bundle
from memetag.models.bundles.manifest import Score


def with_thresholds(
    bundle: Bundle, scores: Collection[str], harmless: Sequence[Assessment], rate: float
) -> Bundle:
    """Each of `scores` gets an equal part of `rate`. The bundle's other scores are not touched."""
    part = rate / len(bundle.manifest.scores)

    def chosen(name: str, score: Score) -> Score:
        if name not in scores or name not in bundle.manifest.scores:
            return score
        found = sorted(assessment.scores.get(name, 0.0) for assessment in harmless)
        threshold = min(1.0, round(found[-1 - int(part * len(found))] + 1e-6, 6))
        return score.model_copy(update={"threshold": threshold, "false_positive_rate": part})

    specs = [
        spec.model_copy(update={"scores": {n: chosen(n, s) for n, s in spec.scores.items()}})
        for spec in bundle.manifest.detectors
    ]
    return Bundle.of(bundle.manifest.name, specs, bundle.files)
