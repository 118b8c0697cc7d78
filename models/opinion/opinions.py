"""An opinion, and what it does to a verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from pydantic import BaseModel

from memetag.models.assessment import Assessment
from memetag.models.judge import Judged
from memetag.models.opinion.doubts import UNJUDGED
from memetag.models.opinion.prompt import MOST_WORDS, Answer
from memetag.models.policy import SECOND_OPINION, Policy
from memetag.models.verdict import OpinionStatus, Scores, SecondOpinion

CLEARED = "second_opinion_cleared"


class Opinion(BaseModel, frozen=True):
    status: OpinionStatus
    model: str
    answer: Answer | None = None


def with_opinions(
    parts: Sequence[Judged], caption: Judged | None, opinions: Mapping[int, Opinion]
) -> tuple[list[Judged], Judged | None]:
    """`opinions` are by `Question.at`."""
    pieces = [*parts, caption] if caption else [*parts]
    for at, opinion in opinions.items():
        pieces[at] = _with_opinion(pieces[at], opinion)
    return pieces[: len(parts)], pieces[-1] if caption else None


def counted(found: Assessment, answer: Answer, policy: Policy) -> Assessment:
    """What the policy is to decide on. An answer that clears takes the place of the scores."""
    scores = {SECOND_OPINION: answer.chance}
    low = policy.clear is not None and answer.chance <= policy.clear
    if low and len(found.text) <= MOST_WORDS and policy.decide(found)[0] == "review":
        rest = tuple(cause for cause in found.unexamined if cause not in UNJUDGED)
        return found.model_copy(update={"scores": scores, "unexamined": rest, "labels": {}})
    return found.model_copy(update={"scores": found.scores | scores})


def _with_opinion(judged: Judged, opinion: Opinion) -> Judged:
    part, judge, answer = judged.part, judged.judge, opinion.answer
    category = answer.category if answer else None
    told = SecondOpinion(status=opinion.status, category=category, model=opinion.model)
    if not answer:
        return replace(judged, part=part.model_copy(update={"second_opinion": told}))
    found = counted(judged.found, answer, judge.policy)
    decision, reasons = judge.policy.decide(found)
    changes = {
        "decision": decision,
        "reasons": [CLEARED] if (part.decision, decision) == ("review", "allow") else reasons,
        "risk": judge.policy.risk(found),
        "scores": Scores(**dict(part.scores) | found.scores),
        "second_opinion": told,
        "explanation": (answer.reason or None) if judge.with_text else None,
    }
    return replace(judged, part=part.model_copy(update=changes), found=found)
