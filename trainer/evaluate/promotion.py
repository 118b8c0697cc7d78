"""A candidate becomes current only if it is no worse on the same rows, allowing for chance."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from memetag.models.bundles.bundle import GATE, MEMETAG, Bundle
from memetag.models.bundles.registry import Registry
from memetag.models.errors import BundleError, DataError, SetupError
from memetag.models.pipeline import Pipeline
from memetag.models.policy import Policy
from memetag.models.runtime.device import Runtime
from memetag.models.settings import PolicySettings
from memetag.trainer.data.examples import Example
from memetag.trainer.data.samples import Progress
from memetag.trainer.evaluate.evaluation import Case, judge_examples
from memetag.trainer.evaluate.metrics import Estimate, paired_change, placements

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Measure:
    name: str
    fault: str  # what a candidate does that loses by this measure
    more_is_better: bool
    trifle: float  # a loss up to this passes, even if it is certain
    grave: float  # a loss from this on is refused, even if it may be chance


AUROC = Measure(name="AUROC", fault="ranks {} worse", more_is_better=True, trifle=0.01, grave=0.05)
RECALL = Measure(
    name="recall", fault="catches fewer harmful {}", more_is_better=True, trifle=0.02, grave=0.1
)
FALSE_FLAGS = Measure(
    name="false flags",
    fault="flags more harmless {}",
    more_is_better=False,
    trifle=0.01,
    grave=0.05,
)
FALSE_BLOCKS = Measure(
    name="false blocks", fault="blocks more harmless {}", more_is_better=False, trifle=0, grave=0.01
)


@dataclass(frozen=True, kw_only=True)
class Change:
    """One measure of the two bundles, on the same rows."""

    measure: Measure
    rows: int
    current: float  # the AUROC, or a count of rows
    candidate: float
    difference: Estimate  # the candidate's AUROC or share, less the current bundle's

    @property
    def loss(self) -> Estimate:
        d = self.difference
        return Estimate.of(-d.value, -d.low, -d.high) if self.measure.more_is_better else d

    @property
    def is_worse(self) -> bool:
        """By more than chance, and by enough to matter."""
        return self.loss.low > 0 and self.loss.value > self.measure.trifle

    @property
    def looks_grave(self) -> bool:
        # Where recall is low, all of it can be lost within a few points.
        halved = self.measure is RECALL and self.candidate < self.current / 2
        return halved or self.loss.value >= self.measure.grave

    def figures(self) -> list[str]:
        """The current bundle's and the candidate's."""
        form = ".4f" if self.measure is AUROC else ".0f"
        return [format(figure, form) for figure in (self.current, self.candidate)]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    rows: str  # "images" or "texts"
    changes: list[Change]  # those that the rows and the policy allow

    @property
    def objections(self) -> list[str]:
        found = []
        for change in self.changes:
            if change.is_worse or change.looks_grave:
                old, new = change.figures()
                fault = f"{change.measure.fault.format(self.rows)} ({new} against {old})"
                doubt = "" if change.is_worse else ", on too few rows to tell that from chance"
                found.append(fault + doubt)
        return found

    @property
    def unsettled(self) -> list[str]:
        """The measures for which these rows neither show a loss nor rule out a grave one."""
        unproven = (change for change in self.changes if not change.is_worse)
        return [c.measure.name for c in unproven if c.loss.high >= c.measure.grave]


@dataclass(frozen=True, kw_only=True)
class Promotion:
    candidate: str
    comparisons: list[Comparison]
    promoted: bool


def promote(
    registry: Registry,
    source: Path,
    examples: Sequence[Example],
    policy: PolicySettings,
    runtime: Runtime,
    progress: Progress,
    *,
    force: bool = False,
) -> Promotion:
    """Forced, it needs no examples, but the candidate must still load."""
    if not (examples or force):
        raise SetupError("Give an evaluation set to compare the bundles on, or --force.")

    def loaded(bundle: Bundle) -> Pipeline:
        return Pipeline(bundle, runtime, Policy.of(policy, bundle.manifest.review_threshold))

    candidate = loaded(Bundle.open(source))
    state = registry.start()
    name = candidate.bundle.name
    comparisons = []
    if examples and name != state.current:
        _warn_of_leaks(candidate.bundle, examples)
        try:
            current = loaded(registry.current())
        except BundleError as error:
            raise BundleError(
                f"The current bundle cannot be compared with: {error} "
                "To replace it unseen, give --force and no data."
            ) from error
        _check_covered(current.bundle, candidate.bundle, examples)
        comparisons = compare(
            *(judge_examples(examples, p, progress) for p in (current, candidate))
        )
    objected = any(comparison.objections for comparison in comparisons)
    if force or not objected:
        if registry.add(source) != name:
            raise BundleError(f"{source} changed while it was measured: promote it again.")
        registry.promote(name, replacing=state.current, forced=objected or not examples)
    return Promotion(candidate=name, comparisons=comparisons, promoted=force or not objected)


def _check_covered(current: Bundle, candidate: Bundle, examples: Sequence[Example]) -> None:
    """Texts say nothing of the parts that look at pictures."""
    changed = any(current.files[name] != candidate.files[name] for name in (GATE, MEMETAG))
    labels = {bool(e.harmful) for e in examples if e.image and _is_labelled(e)}
    if changed and len(labels) < 2:
        raise DataError(
            f"{candidate.name} judges pictures differently: "
            "give an evaluation set with both harmful and harmless images."
        )


def _is_labelled(example: Example) -> bool:
    """A non-meme with no harm label is harmless, as in `eval`."""
    return example.harmful is not None or example.meme is False


def compare(current: Sequence[Case], candidate: Sequence[Case]) -> list[Comparison]:
    """A row that only one bundle can score, such as a text, counts as harmless to the other."""
    labelled = {
        id(case.example): case.example
        for case in (*current, *candidate)
        if _is_labelled(case.example)
    }
    kinds = {
        kind: [example for example in labelled.values() if bool(example.image) == has_image]
        for kind, has_image in (("images", True), ("texts", False))
    }
    if not any(len({bool(e.harmful) for e in rows}) == 2 for rows in kinds.values()):
        raise DataError("The evaluation set needs both harmful and harmless rows: check --split.")
    return [
        Comparison(rows=kind, changes=_changes(rows, current, candidate))
        for kind, rows in kinds.items()
        if rows
    ]


def _changes(
    rows: Sequence[Example], current: Sequence[Case], candidate: Sequence[Case]
) -> list[Change]:
    before, after = _outcomes(rows, current), _outcomes(rows, candidate)
    if not any(case.decision == "block" for case in (*current, *candidate)):
        before.pop(FALSE_BLOCKS, None)  # as with any policy that only reviews
    changes = []
    for measure, old in before.items():
        new = after[measure]
        summary = np.mean if measure is AUROC else np.sum
        changes.append(
            Change(
                measure=measure,
                rows=sum(map(len, old)),
                current=float(summary(old[0])),
                candidate=float(summary(new[0])),
                difference=paired_change(old, new),
            )
        )
    return changes


def _outcomes(
    rows: Sequence[Example], cases: Sequence[Case]
) -> dict[Measure, list[NDArray[np.float64]]]:
    """What each row adds to each measure."""
    by_row = {id(case.example): case for case in cases}
    judged = [by_row.get(id(example)) for example in rows]
    harmful = np.array([bool(example.harmful) for example in rows])
    flagged = np.array([bool(case and case.flagged) for case in judged], float)
    blocked = np.array([bool(case and case.decision == "block") for case in judged], float)
    outcomes = {}
    if harmful.any() and not harmful.all():
        outcomes[AUROC] = placements(harmful, [case.risk if case else 0.0 for case in judged])
    if harmful.any():
        outcomes[RECALL] = [flagged[harmful]]
    if not harmful.all():
        outcomes |= {FALSE_FLAGS: [flagged[~harmful]], FALSE_BLOCKS: [blocked[~harmful]]}
    return outcomes


def _warn_of_leaks(candidate: Bundle, examples: Sequence[Example]) -> None:
    sources = {example.source for example in examples if example.split in (None, "train")}
    for source in sorted(sources & candidate.manifest.memetag.trained_on.keys()):
        log.warning(
            "%s was trained on rows from %r. If these are among them, its figures flatter it.",
            candidate.name,
            source,
        )
