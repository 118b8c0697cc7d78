"""Measuring a bundle on labelled data, through the pipeline that serves it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from pydantic import BaseModel

from memetag.models.assessment import Assessment
from memetag.models.captions import Caption
from memetag.models.errors import DataError
from memetag.models.judge import Judge
from memetag.models.pipeline import Pipeline
from memetag.models.policy import SECOND_OPINION, Decision
from memetag.models.post import Envelope
from memetag.models.verdict import FLAGGED
from memetag.trainer.data.examples import Example
from memetag.trainer.data.samples import Progress, Sample, Sampler
from memetag.trainer.evaluate.metrics import Impact, Measures, impact, measure

Section = dict[str, Measures]  # for all of its rows together, and for each source or group
_Outcome = tuple[str, bool | None, float, bool]  # source or group, label if any, score, prediction


@dataclass(frozen=True)
class Judged:
    """One example and what a bundle made of it. What was not scored counts as found harmless."""

    example: Example
    sample: Sample | None  # None for a text with no image
    assessment: Assessment
    judge: Judge
    worst: Example | None = None  # of a whole post, the image or the caption that decided

    @property
    def decision(self) -> Decision:
        return self.judge.policy.decide(self.assessment)[0]

    @property
    def flagged(self) -> bool:
        return self.decision in FLAGGED

    @property
    def risk(self) -> float:
        return self.judge.policy.risk(self.assessment) or 0.0


class Evaluation(BaseModel):
    model: str
    split: str
    pipeline: Section  # `risk` and the decision on the images, against the harm label
    texts: Section  # the same, on the rows that have no image
    gate: Section  # on the images that have text
    scores: dict[str, Section]  # each score of the manifest, by itself
    non_memes: Section  # how often those with no harm label are flagged
    groups: Section  # how often each group's harmless rows are flagged
    policy: Impact | None  # on the rows of `pipeline` or, with no such rows, `texts`


def tables(evaluations: Sequence[Evaluation]) -> dict[str, list[tuple[str, str, Measures]]]:
    """By title, each section that has rows: its sources, with the bundles one below the other."""
    found = defaultdict(list)
    for e in evaluations:
        scores = {f"score {name}": section for name, section in e.scores.items()}
        first = {"pipeline": e.pipeline, "texts": e.texts, "gate": e.gate, **scores}
        for title, section in {**first, "non_memes": e.non_memes, "groups": e.groups}.items():
            for source, measures in section.items():
                found[title].append((source, e.model, measures))
    return {title: sorted(rows, key=lambda row: row[0]) for title, rows in found.items()}


def judge_examples(
    examples: Sequence[Example], pipeline: Pipeline, progress: Progress
) -> list[Judged]:
    """Images that cannot be decoded are reported and left out."""
    parts = {id(e): e.parts() if e.is_post else [e] for e in examples}
    sampler = Sampler.load(pipeline.runtime, progress)
    assessed = sampler.assess(pipeline, [part for some in parts.values() for part in some])
    by_part = {id(sample.example): (sample, found) for sample, found in assessed}
    rows = []
    with progress(
        "Scoring texts", sum(bool(e.caption or not e.image) for e in examples)
    ) as advance:
        for example in examples:
            images = [by_part[id(part)] for part in parts[id(example)] if id(part) in by_part]
            if example.is_post:
                rows += _judged_post(example, images, pipeline)
            elif example.image:
                rows += [Judged(example, *image, pipeline.judge) for image in images]
            else:
                found = pipeline.assess_words(example.text or "")
                rows.append(Judged(example, None, found, pipeline.judge))
            if example.caption or not example.image:
                advance()
    return rows


def _judged_post(
    post: Example, images: Sequence[tuple[Sample, Assessment]], pipeline: Pipeline
) -> list[Judged]:
    """As a worker would judge it. Each score is the highest in any of its parts."""
    if len(images) < len(post.parts()):
        return []  # its label may be for the part that was left out
    judge, caption = pipeline.judge, Caption.of(post.caption)
    parts = [judge.part(sample.sha256, None, found) for sample, found in images]
    own = typed = None
    if caption:
        typed = pipeline.judge_caption(caption, own := pipeline.result(caption), parts)
    if not (pieces := [*parts, typed] if typed else parts):
        return []
    at = judge.combine(Envelope(id=post.where), parts, typed).part
    scores = dict(sorted((s for p in pieces for s in p.found.scores.items()), key=lambda s: s[1]))
    found = pieces[-1 if at is None else at].found.model_copy(update={"scores": scores})
    sample = images[at or 0][0] if images else None
    worst = post.caption_row() if at is None else images[at][0].example
    if (
        at is None
        and typed
        and typed.result is not own
        and (flags := judge.policy.flags(typed.found))
    ):
        worst = replace(worst, text=typed.found.evidence[flags[0]])  # it spans a picture's words
    return [Judged(post, sample, found, judge, worst)]


def evaluate(judged: Sequence[Judged], split: str, prevalence: float | None = None) -> Evaluation:
    if not (rows := [row for row in judged if row.sample or row.assessment.scores]):
        raise DataError("The data has no rows that the bundle can judge: set --split.")
    judge = rows[0].judge
    labelled = [row for row in rows if row.example.harmful is not None]
    others = (row for row in rows if row.example.harmful is None and row.example.meme is False)
    grouped = (row for row in labelled if row.example.group and not row.example.harmful)
    images = [row for row in labelled if row.sample]
    decisions = [(bool(row.example.harmful), row.decision) for row in images or labelled]
    return Evaluation(
        model=judge.model,
        split=split,
        pipeline=_by_risk(images),
        texts=_by_risk(row for row in labelled if not row.sample),
        gate=_section(
            (row.example.source, row.example.meme, gate.score, bool(row.assessment.is_meme))
            for row in rows
            if (gate := row.assessment.gate)
        ),
        scores={n: _by_score(n, rows) for n in judge.policy.review if n != SECOND_OPINION},
        non_memes=_by_risk(others),
        groups=_by_risk(grouped, "group"),
        policy=impact(decisions, judge.policy, prevalence),
    )


def _by_risk(rows: Iterable[Judged], key: str = "source") -> Section:
    return _section(
        (getattr(row.example, key), bool(row.example.harmful), row.risk, row.flagged)
        for row in rows
    )


def _by_score(name: str, rows: Sequence[Judged]) -> Section:
    """Against its own labels or, in a source that has none, against the harm label."""
    own = {row.example.source for row in rows if row.example.scores.get(name, 0.5) != 0.5}
    by_own: list[_Outcome] = []
    by_harm: list[_Outcome] = []
    for row in rows:
        example, score, policy = row.example, row.assessment.scores.get(name), row.judge.policy
        truth = example.harmful
        if (vote := example.scores.get(name)) is not None:
            truth = None if vote == 0.5 else vote > 0.5
        elif truth and example.source in own:
            truth = None  # it is harmful, but perhaps in another way
        if row.sample or score is not None:  # some scores need a picture
            limit = min(policy.review[name], policy.block.get(name, 1))
            outcome = (example.source, truth, score or 0.0, score is not None and score >= limit)
            (by_own if example.source in own else by_harm).append(outcome)
    mark = " (by harm)" if by_own else ""
    return _section(by_own) | {key + mark: found for key, found in _section(by_harm).items()}


def _section(outcomes: Iterable[_Outcome]) -> Section:
    slices = defaultdict(list)
    for key, *outcome in outcomes:
        if outcome[0] is not None:
            slices[key].append(outcome)
    rows = dict(sorted(slices.items()))
    if len(rows) > 1:
        rows = {"(all)": [row for some in rows.values() for row in some], **rows}
    return {name: measure(*zip(*some, strict=True)) for name, some in rows.items()}
