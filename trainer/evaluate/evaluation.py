"""Measuring a bundle on labelled data, through the pipeline that serves it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from memetag.models.assessment import Assessment
from memetag.models.detectors.memetag import HARMFUL
from memetag.models.errors import BadPost, DataError
from memetag.models.job import Job
from memetag.models.pipeline import Pipeline
from memetag.models.policy import Decision
from memetag.models.verdict import FLAGGED, Judge
from memetag.trainer.data.datasets import read_datasets
from memetag.trainer.data.examples import Example
from memetag.trainer.data.samples import Progress, Sample, Sampler, content_of
from memetag.trainer.evaluate.impact import Impact, impact
from memetag.trainer.evaluate.metrics import Measures, measure

ALL = "all"
_BATCH = 32


@dataclass(frozen=True)
class Case:
    """One example and what the bundle made of it."""

    example: Example
    sample: Sample | None  # None for a text with no image
    assessment: Assessment
    decision: Decision
    reasons: list[str]

    @property
    def flagged(self) -> bool:
        return self.decision in FLAGGED

    @property
    def risk(self) -> float:
        """What is not scored, such as a meme that the gate drops, counts as found harmless."""
        return max(self.assessment.scores.values(), default=0.0)


class Evaluation(BaseModel):
    """Each section holds the measures for all of its rows together, and for each source."""

    model: str
    split: str
    pipeline: dict[str, Measures]  # `risk` and the decision, against the harm label
    harmful: dict[str, Measures]  # the same rows, by MemeTAG's score alone
    gate: dict[str, Measures]  # on the images that have text
    hate_speech: dict[str, Measures]  # on the rows that have no image
    non_memes: dict[str, Measures]  # how often those with no harm label are flagged
    groups: dict[str, Measures]  # how often each group's harmless rows are flagged
    policy: Impact | None  # on the rows of `pipeline` or, with no such rows, `hate_speech`

    def sections(self) -> dict[str, dict[str, Measures]]:
        return {name: value for name, value in self if isinstance(value, dict) and value}


def assess(pipeline: Pipeline, samples: Sequence[Sample], progress: Progress) -> list[Assessment]:
    assessments = []
    with progress("Scoring", len(samples)) as advance:
        for start in range(0, len(samples), _BATCH):
            batch = samples[start : start + _BATCH]
            jobs = [Job(content=content_of(s.example), features=s.features) for s in batch]
            for sample, outcome in zip(batch, pipeline.assess(jobs), strict=True):
                if isinstance(outcome, BadPost):
                    raise DataError(f"{sample.example.where} changed during the run: {outcome}")
                assessments.append(outcome.assessment)
            advance(len(batch))
    return assessments


def rows_of(data: Sequence[Path], split: str, image_folders: Sequence[Path]) -> list[Example]:
    """The rows of one split, and those that have none."""
    examples = read_datasets(data, image_folders)
    examples = [e for e in examples if split == ALL or e.split in (split, None)]
    if not examples:
        raise DataError(f"The data has no {split} rows: set --split.")
    return examples


def judge_examples(
    examples: Sequence[Example], pipeline: Pipeline, progress: Progress
) -> list[Case]:
    images = [example for example in examples if example.image]
    encoders = pipeline.encoders("words", "meme")
    samples = Sampler.load(pipeline.runtime, progress).encode("Reading images", images, encoders)
    found: list[tuple[Example, Sample | None, Assessment]] = [
        (sample.example, sample, assessment)
        for sample, assessment in zip(samples, assess(pipeline, samples, progress), strict=True)
    ]
    texts = [example for example in examples if not example.image]
    with progress("Scoring texts", len(texts)) as advance:
        for example in texts:
            if (scored := pipeline.assess_words(example.text or "")).scores:
                found.append((example, None, scored))
            advance()
    if not found:
        raise DataError(f"The data has no rows that {pipeline.judge.model} can judge: set --split.")
    return [Case(e, s, a, *pipeline.judge.policy.decide(a)) for e, s, a in found]


def evaluate(
    cases: Sequence[Case], judge: Judge, split: str, prevalence: float | None = None
) -> Evaluation:
    labelled = [case for case in cases if case.example.harmful is not None]
    others = [c for c in cases if c.example.meme is False and c.example.harmful is None]
    harmless = [c for c in labelled if c.example.group and not c.example.harmful]
    posts = [case for case in labelled if case.sample] or labelled
    outcomes = [(bool(case.example.harmful), case.decision) for case in posts]
    return Evaluation(
        model=judge.model,
        split=split,
        pipeline=_by(_source, (c for c in labelled if c.sample), _harm),
        harmful=_by(_source, (c for c in labelled if c.sample), _memetag),
        gate=_by(_source, gate_cases(cases), _gate),
        hate_speech=_by(_source, (c for c in labelled if not c.sample), _harm),
        non_memes=_by(_source, others, _harm),
        groups=_by(lambda case: case.example.group or "", harmless, _harm),
        policy=impact(outcomes, judge.policy, prevalence),
    )


def gate_cases(cases: Iterable[Case]) -> list[Case]:
    return [case for case in cases if case.example.meme is not None and case.assessment.gate]


def _source(case: Case) -> str:
    return case.example.source


def _harm(case: Case) -> tuple[bool, float, bool]:
    return bool(case.example.harmful), case.risk, case.flagged


def _memetag(case: Case) -> tuple[bool, float, bool]:
    score = case.assessment.scores.get(HARMFUL, 0.0)
    return bool(case.example.harmful), score, HARMFUL in case.reasons


def _gate(case: Case) -> tuple[bool, float, bool]:
    assert case.assessment.gate
    return bool(case.example.meme), case.assessment.gate.score, bool(case.assessment.is_meme)


def _by(
    key: Callable[[Case], str],
    cases: Iterable[Case],
    outcome: Callable[[Case], tuple[bool, float, bool]],
) -> dict[str, Measures]:
    slices = defaultdict(list)
    for case in cases:
        slices[key(case)].append(outcome(case))
    rows = dict(sorted(slices.items()))
    if len(rows) > 1:
        rows = {f"({ALL})": [row for some in rows.values() for row in some], **rows}
    return {name: measure(*zip(*some, strict=True)) for name, some in rows.items()}
