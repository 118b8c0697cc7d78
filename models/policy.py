"""From scores to a decision."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field

from memetag.models.assessment import Assessment, Probability
from memetag.models.errors import SetupError
from memetag.models.settings import PolicySettings

Decision = Literal["allow", "review", "block", "skip", "error"]

_EXAMPLE = "write [harmful] on one line and review = 0.6 on the next"


class Scores(BaseModel):
    harmful: Probability | None = Field(default=None, description="MemeTAG's, for memes.")
    hate_speech: Probability | None = Field(default=None, description="From the words alone.")


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Thresholds by score name. A score at its threshold counts as over it."""

    review: Mapping[str, float]
    block: Mapping[str, float]

    @classmethod
    def of(cls, settings: PolicySettings, bundle_threshold: float) -> Self:
        """Each threshold is the policy file's, or else the flag's, or else the bundle's."""
        review, block = settings.review_threshold, settings.block_threshold
        reviews = dict.fromkeys(Scores.model_fields, bundle_threshold if review is None else review)
        blocks = {} if block is None else dict.fromkeys(Scores.model_fields, block)
        written = _read(settings.policy) if settings.policy else Policy(review={}, block={})
        return cls(review={**reviews, **written.review}, block={**blocks, **written.block})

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


def _read(file: Path) -> Policy:
    try:
        document = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SetupError(f"Cannot read the policy {file}: {error.strerror}.") from error
    except UnicodeDecodeError:
        raise SetupError(f"{file} is not UTF-8 text: save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{file} is not TOML: {error}. To start, {_EXAMPLE}.") from error
    limits: dict[str, dict[str, float]] = {"review": {}, "block": {}}
    for heading, table in document.items():
        score = heading.lower().replace("-", "_")
        if score not in Scores.model_fields or not isinstance(table, dict):
            known = " and ".join(f"[{name}]" for name in Scores.model_fields)
            raise SetupError(f"{file}: {heading!r} is not a score's table. Those are {known}.")
        for key, value in table.items():
            if key.lower() not in limits:
                raise SetupError(f"{file}: [{heading}] takes review and block, not {key!r}.")
            if type(value) not in (int, float) or not 0 <= value <= 1:
                raise SetupError(
                    f"{file}: {key} in [{heading}] is {value!r}: write a bare number from 0 to 1."
                )
            if score in limits[key.lower()]:
                raise SetupError(f"{file}: {key} is set twice for {score}: keep one.")
            limits[key.lower()][score] = float(value)
        if limits["review"].get(score, 0) > limits["block"].get(score, 1):
            raise SetupError(f"{file}: [{heading}] blocks below its review threshold: swap them.")
    if not any(limits.values()):
        raise SetupError(f"{file} sets no threshold: {_EXAMPLE}.")
    return Policy(review=limits["review"], block=limits["block"])
