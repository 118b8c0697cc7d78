"""A candidate becomes current only if it is no worse on the same rows, allowing for chance."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from memetag.models.bundles.bundle import Bundle
from memetag.models.bundles.registry import Registry
from memetag.models.errors import BundleError, DataError, SetupError
from memetag.models.judge import Judge
from memetag.models.pipeline import Pipeline
from memetag.models.proof import proven_runtime
from memetag.models.settings import ModelSettings
from memetag.trainer.data.examples import Example
from memetag.trainer.data.samples import Progress
from memetag.trainer.evaluate.evaluation import Judged, judge_examples
from memetag.trainer.evaluate.metrics import Estimate, paired_change, placements

log = logging.getLogger(__name__)


class _Limits(NamedTuple):
    fault: str  # what a candidate does that loses by this measure
    more_is_better: bool
    small: float  # a loss up to this passes, even if it is certain
    large: float  # a loss from this on is refused, even if it may be chance


_LABELS = {True: "harmful", False: "harmless", None: "-"}
_LIMITS = {
    "AUROC": _Limits("ranks {} worse", True, small=0.01, large=0.05),
    "recall": _Limits("catches fewer harmful {}", True, small=0.02, large=0.1),
    "false flags": _Limits("flags more harmless {}", False, small=0.01, large=0.05),
    "false blocks": _Limits("blocks more harmless {}", False, small=0, large=0.01),
}


@dataclass(frozen=True)
class Change:
    """One measure of the two bundles, on the same rows."""

    measure: str
    rows: int
    current: float  # the AUROC, or a count of rows
    candidate: float
    difference: Estimate  # the candidate's AUROC or share, less the current bundle's

    @property
    def loss(self) -> Estimate:
        d = self.difference
        return Estimate.of(-d.value, -d.low, -d.high) if _LIMITS[self.measure].more_is_better else d

    @property
    def is_worse(self) -> bool:
        """By more than chance, and by enough to matter."""
        return self.loss.low > 0 and self.loss.value > _LIMITS[self.measure].small

    def figures(self) -> list[str]:
        """The current bundle's, the candidate's, and the difference."""
        form, d = ".4f" if self.measure == "AUROC" else ".0f", self.difference
        difference = f"{d.value:+.3f} ({d.low:+.3f} to {d.high:+.3f})"
        return [format(self.current, form), format(self.candidate, form), difference]


@dataclass(frozen=True)
class Comparison:
    rows: str  # "images" or "texts"
    changes: list[Change]  # those that the rows and the policy allow
    differences: list[dict[str, str]]  # `where`, `label`, and the two decisions of each such row

    @property
    def objections(self) -> list[str]:
        found = []
        for change in self.changes:
            limits, (old, new, _) = _LIMITS[change.measure], change.figures()
            # Where recall is low, all of it can be lost within a few points.
            halved = change.measure == "recall" and change.candidate < change.current / 2
            if change.is_worse or halved or change.loss.value >= limits.large:
                doubt = "" if change.is_worse else ", on too few rows to tell that from chance"
                found.append(f"{limits.fault.format(self.rows)} ({new} against {old}){doubt}")
        return found

    @property
    def unsettled(self) -> list[str]:
        """The measures for which these rows neither show a loss nor rule out a large one."""
        unproven = (change for change in self.changes if not change.is_worse)
        return [c.measure for c in unproven if c.loss.high >= _LIMITS[c.measure].large]


def promote(
    registry: Registry,
    source: Path,
    examples: Sequence[Example],
    settings: ModelSettings,
    progress: Progress,
    *,
    force: bool = False,
) -> tuple[str, list[Comparison]]:
    """The candidate's name and how it compares. Forced, it needs no examples, but must load."""
    if not (examples or force):
        raise SetupError("Give an evaluation set to compare the bundles on, or --force.")

    def loaded(bundle: Bundle) -> Pipeline:
        return Pipeline(bundle, proven_runtime(settings, bundle), Judge.of(bundle, settings))

    candidate = loaded(Bundle.open(source))
    state, name = registry.start(), candidate.bundle.name
    comparisons = []
    if examples and name != state.current:
        try:
            current = loaded(registry.current())
        except BundleError as error:
            raise BundleError(
                f"The current bundle cannot be compared with: {error} "
                "To replace it unseen, give --force and no data."
            ) from error
        _warn_of_leaks(candidate.bundle, examples)
        before, after = (judge_examples(examples, p, progress) for p in (current, candidate))
        comparisons = compare(before, after)
        ranked = {c.rows for c in comparisons for x in c.changes if x.measure == "AUROC"}
        if "images" not in ranked and _for_pictures(current) != _for_pictures(candidate):
            raise DataError(
                f"{name} judges pictures differently: "
                "give an evaluation set with both harmful and harmless images."
            )
        if not ranked:
            raise DataError("The evaluation set needs both harmful and harmless rows: set --split.")
    objected = any(comparison.objections for comparison in comparisons)
    if force or not objected:
        if registry.add(source) != name:
            raise BundleError(f"{source} changed while it was measured: promote it again.")
        registry.promote(name, replacing=state.current, forced=objected or not examples)
    return name, comparisons


def _for_pictures(pipeline: Pipeline) -> list[object]:
    """The detectors that texts say nothing of, with their files' checksums."""
    manifest, from_words = pipeline.bundle.manifest, pipeline.assess_words("a").scores
    specs = (spec for spec in manifest.detectors if spec.scores.keys() - from_words.keys())
    return [(spec, [manifest.checksums[file] for file in spec.all_files]) for spec in specs]


def compare(current: Sequence[Judged], candidate: Sequence[Judged]) -> list[Comparison]:
    """Of two bundles' judgements on the same examples. Images and texts are compared apart."""
    earlier = {id(row.example): row for row in current}
    pairs = [(old, new) for new in candidate if (old := earlier.get(id(new.example)))]
    return [
        Comparison(kind, _changes(some), _differences(some))
        for kind, has_image in (("images", True), ("texts", False))
        if (some := [pair for pair in pairs if bool(pair[0].example.image) == has_image])
    ]


def _differences(pairs: Sequence[tuple[Judged, Judged]]) -> list[dict[str, str]]:
    """The rows on which the decisions differ. Those that the candidate gets wrong come first."""
    rows = [(old.example, old, new) for old, new in pairs if old.decision != new.decision]
    return [
        {
            "where": e.where,
            "label": _LABELS[e.truth],
            "current": a.decision,
            "candidate": b.decision,
        }
        for e, a, b in sorted(rows, key=lambda row: row[0].truth in (None, row[2].flagged))
    ]


def _changes(pairs: Sequence[tuple[Judged, Judged]]) -> list[Change]:
    before, after = map(_outcomes, zip(*pairs, strict=True))
    if not any(row.decision == "block" for pair in pairs for row in pair):
        before.pop("false blocks", None)  # as with any policy that only reviews
    changes = []
    for measure, old in before.items():
        new, summary = after[measure], np.mean if measure == "AUROC" else np.sum
        figures = float(summary(old[0])), float(summary(new[0]))
        changes.append(Change(measure, sum(map(len, old)), *figures, paired_change(old, new)))
    return changes


def _outcomes(judged: Sequence[Judged]) -> dict[str, list[NDArray[np.float64]]]:
    """What each labelled row adds to each measure."""
    rows = [row for row in judged if row.example.truth is not None]
    harmful = np.array([row.example.truth for row in rows], bool)
    flagged = np.array([row.flagged for row in rows], float)
    blocked = np.array([row.decision == "block" for row in rows], float)
    outcomes = {}
    if harmful.any() and not harmful.all():
        outcomes["AUROC"] = placements(harmful, [row.risk for row in rows])
    if harmful.any():
        outcomes["recall"] = [flagged[harmful]]
    if not harmful.all():
        outcomes |= {"false flags": [flagged[~harmful]], "false blocks": [blocked[~harmful]]}
    return outcomes


def _warn_of_leaks(candidate: Bundle, examples: Sequence[Example]) -> None:
    sources = {example.source for example in examples if example.split in (None, "train")}
    trained = {source for spec in candidate.manifest.detectors for source in spec.trained_on}
    for source in sorted(sources & trained):
        message = "%s was trained on rows from %r. If these are among them, its figures flatter it."
        log.warning(message, candidate.name, source)
