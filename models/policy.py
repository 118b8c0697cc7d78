"""From scores to a decision."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, model_validator

from memetag.models.assessment import Assessment, Probability
from memetag.models.errors import SetupError, first_problem
from memetag.models.settings import PolicySettings

Decision = Literal["allow", "review", "block", "skip", "error"]

_EVEN_ODDS = 0.5  # for a score with no threshold, which must not pass unseen
_EXAMPLE = "write [harmful] on one line and review = 0.6 on the next"


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Thresholds by score name. A score at its threshold counts as over it."""

    review: Mapping[str, float]
    block: Mapping[str, float]

    @classmethod
    def of(cls, settings: PolicySettings, thresholds: Mapping[str, float]) -> Self:
        """Each threshold is the policy file's, or else the flag's, or else the bundle's."""
        tables = _read(settings.policy, thresholds) if settings.policy else {}
        review, block = {}, {}
        for score, threshold in thresholds.items():
            table = tables.get(score, _Table())
            reviews = (table.review, settings.review_threshold, threshold)
            review[score] = next(limit for limit in reviews if limit is not None)
            limit = settings.block_threshold if table.block is None else table.block
            if limit is not None:
                block[score] = limit
        return cls(review=review, block=block)

    def decide(self, assessment: Assessment) -> tuple[Decision, list[str]]:
        """The decision and its reasons."""
        if reasons := _over(self.block, assessment.scores):
            return "block", reasons
        unknown = {name: _EVEN_ODDS for name in assessment.scores if name not in self.review}
        reasons = _over({**self.review, **unknown}, assessment.scores)
        if assessment.unexamined:
            reasons.append("unexamined")
        if reasons:
            return "review", reasons
        if not assessment.text and not assessment.scores:
            return "skip", ["no_text"]
        return "allow", ["not_meme"] if assessment.is_meme is False else []

    def risk(self, assessment: Assessment) -> float | None:
        return max(assessment.scores.values(), default=None)


def _over(thresholds: Mapping[str, float], scores: Mapping[str, float]) -> list[str]:
    return [name for name, limit in thresholds.items() if name in scores and scores[name] >= limit]


class _Table(BaseModel):
    """One score's thresholds in a policy file."""

    model_config = ConfigDict(extra="forbid", strict=True)

    review: Probability | None = None
    block: Probability | None = None

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.block is not None and (self.review or 0) > self.block:
            raise ValueError("it blocks below its review threshold: swap them")
        return self


def _read(file: Path, scores: Mapping[str, float]) -> dict[str, _Table]:
    try:
        document = _lower_case(tomllib.loads(file.read_text(encoding="utf-8-sig")))
        if unknown := [heading for heading in document if heading not in scores]:
            known = ", ".join(f"[{name}]" for name in scores)
            raise ValueError(f"{unknown[0]!r} is not a score's table. The bundle has {known}")
        tables = TypeAdapter(dict[str, _Table]).validate_python(document)
    except OSError as error:
        raise SetupError(f"Cannot read the policy {file}: {error.strerror}.") from error
    except UnicodeDecodeError:
        raise SetupError(f"{file} is not UTF-8 text: save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{file} is not TOML: {error}. To start, {_EXAMPLE}.") from error
    except ValidationError as error:
        raise SetupError(f"{file}: {first_problem(error)}. For example, {_EXAMPLE}.") from error
    except ValueError as error:
        raise SetupError(f"{file}: {error}.") from error
    if not any(table.model_fields_set for table in tables.values()):
        raise SetupError(f"{file} sets no threshold: {_EXAMPLE}.")
    return tables


def _lower_case(table: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in table.items():
        if (name := key.lower().replace("-", "_")) in found:
            raise ValueError(f"{name} is set twice: keep one")
        found[name] = _lower_case(value) if isinstance(value, dict) else value
    return found
