"""A candidate becomes current only if it is no worse on the same rows."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sklearn.metrics import roc_auc_score

from memetag.models.bundle import GATE, MEMETAG, Bundle
from memetag.models.errors import BundleError, DataError, SetupError
from memetag.models.pipeline import Pipeline
from memetag.models.policy import Policy
from memetag.models.registry import Registry
from memetag.models.runtime import Runtime
from memetag.models.settings import PolicySettings
from memetag.trainer.evaluation import Case, judge_examples
from memetag.trainer.examples import Example
from memetag.trainer.samples import Progress

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Figures:
    auroc: float | None  # None unless there are rows of both kinds
    caught: int
    false_flags: int
    false_blocks: int


@dataclass(frozen=True, kw_only=True)
class Comparison:
    rows: str  # "images" or "texts"
    harmful: int
    harmless: int
    current: Figures
    candidate: Figures

    @property
    def objections(self) -> list[str]:
        old, new = self.current, self.candidate
        found = []
        if old.auroc is not None and new.auroc is not None and new.auroc < old.auroc:
            found.append(f"ranks {self.rows} worse (AUROC {new.auroc:.4f} against {old.auroc:.4f})")
        for verb, ours, theirs in (
            ("flags", new.false_flags, old.false_flags),
            ("blocks", new.false_blocks, old.false_blocks),
        ):
            if ours > theirs:
                found.append(f"{verb} more harmless {self.rows} ({ours} against {theirs})")
        return found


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
    comparisons = []
    for kind, has_image in (("images", True), ("texts", False)):
        if rows := [e for e in labelled.values() if bool(e.image) == has_image]:
            harmful = sum(bool(example.harmful) for example in rows)
            comparisons.append(
                Comparison(
                    rows=kind,
                    harmful=harmful,
                    harmless=len(rows) - harmful,
                    current=_figures(rows, current),
                    candidate=_figures(rows, candidate),
                )
            )
    if not any(c.harmful and c.harmless for c in comparisons):
        raise DataError("The evaluation set needs both harmful and harmless rows: check --split.")
    return comparisons


def _figures(rows: Sequence[Example], cases: Sequence[Case]) -> Figures:
    by_row = {id(case.example): case for case in cases}
    judged = [by_row.get(id(example)) for example in rows]
    truth = [bool(example.harmful) for example in rows]
    risks = [case.risk if case else 0.0 for case in judged]
    flagged = [case for case in judged if case and case.flagged]
    wronged = [case for case in flagged if not case.example.harmful]
    return Figures(
        # Rounded, so that two sums of the same ranking are equal.
        auroc=round(roc_auc_score(truth, risks), 9) if len(set(truth)) == 2 else None,
        caught=len(flagged) - len(wronged),
        false_flags=len(wronged),
        false_blocks=sum(case.decision == "block" for case in wronged),
    )


def _warn_of_leaks(candidate: Bundle, examples: Sequence[Example]) -> None:
    sources = {example.source for example in examples if example.split in (None, "train")}
    for source in sorted(sources & candidate.manifest.memetag.trained_on.keys()):
        log.warning(
            "%s was trained on rows from %r. If these are among them, its figures flatter it.",
            candidate.name,
            source,
        )
