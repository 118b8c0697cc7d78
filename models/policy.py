"""From scores to a decision."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, cast, get_args

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, model_validator

from memetag.models.assessment import Assessment, Probability
from memetag.models.errors import SetupError, first_problem
from memetag.models.settings import PolicySettings

Decision = Literal["allow", "review", "block", "skip", "error"]

CAUSES = (
    "frames",
    "area",
    "lines",
    "text",
    "cut_short",
    "unreadable_text",
    "unsupported_language",
    "parts",
    "unsupported_media",
    "subtitles",
)

SECOND_OPINION = "second_opinion"  # the score that an endpoint adds to a bundle's

_Route = Literal["allow", "review", "block"]
_UNEXAMINED = "unexamined"
_EVEN_ODDS = 0.5  # for a score with no threshold, which must not pass unseen
_EXAMPLE = "write [harmful] on one line and review = 0.6 on the next"


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Thresholds by score name. A score at its threshold counts as over it."""

    review: Mapping[str, float]
    block: Mapping[str, float]
    unexamined: Mapping[str, _Route] = field(default_factory=dict)  # by cause; review unless set
    scaled: bool = True
    clear: float | None = None  # a second opinion this low takes a post out of review

    @classmethod
    def of(
        cls,
        settings: PolicySettings,
        thresholds: Mapping[str, float],
        *,
        scaled: bool = True,
        second_opinion: bool = False,
    ) -> Self:
        """Each threshold is the policy file's, or else the flag's, or else the bundle's."""
        known = {**thresholds, SECOND_OPINION: _EVEN_ODDS}
        tables, routes = _read(settings.policy, known) if settings.policy else ({}, {})
        review, block = {}, {}
        for score, threshold in (known if second_opinion else thresholds).items():
            table = tables.get(score, _Table())
            reviews = (table.review, settings.review_threshold, threshold)
            review[score] = next(limit for limit in reviews if limit is not None)
            # A poster can talk to the large model, so it blocks only if its own table says so.
            usual = None if score == SECOND_OPINION else settings.block_threshold
            limit = usual if table.block is None else table.block
            if limit is not None:
                block[score] = limit
        clear = tables.get(SECOND_OPINION, _Table()).clear if second_opinion else None
        if clear is not None and clear >= review[SECOND_OPINION]:
            raise SetupError(f"{settings.policy}: `clear` must be below the review threshold.")
        return cls(review=review, block=block, unexamined=routes, scaled=scaled, clear=clear)

    def decide(self, assessment: Assessment) -> tuple[Decision, list[str]]:
        """The decision and its reasons."""
        routes = {self.unexamined.get(cause, "review") for cause in assessment.unexamined}
        levels: dict[Decision, Mapping[str, float]] = {
            "block": self.block,
            "review": self._limits(assessment),
        }
        for decision, thresholds in levels.items():
            reasons = _over(thresholds, assessment.scores)
            if reasons := [*reasons, _UNEXAMINED] if decision in routes else reasons:
                return decision, reasons
        if not assessment.text and not assessment.scores:
            return "skip", ["no_text"]
        return "allow", ["not_meme"] if assessment.is_meme is False else []

    def flags(self, assessment: Assessment) -> list[str]:
        """The scores that are over a threshold, the worst first."""
        scores, limits = assessment.scores, self._limits(assessment)
        return sorted(_over(limits, scores), key=lambda name: -_scaled(scores[name], limits[name]))

    def risk(self, assessment: Assessment) -> float | None:
        """The highest score, on a scale where each score's threshold is 0.5."""
        scores, limits = assessment.scores, self._limits(assessment)
        if self.scaled:
            scores = {name: _scaled(score, limits[name]) for name, score in scores.items()}
        return max(scores.values(), default=None)

    def _limits(self, assessment: Assessment) -> dict[str, float]:
        """From where each score flags."""
        names = {**self.review, **assessment.scores}
        return {n: min(self.review.get(n, _EVEN_ODDS), self.block.get(n, 1)) for n in names}


def _scaled(score: float, threshold: float) -> float:
    """The score's odds are divided by the threshold's."""
    over, under = score * (1 - threshold), (1 - score) * threshold
    scaled = round(over / (over + under), 6) if over + under else 0.5
    return scaled if score >= threshold else min(scaled, 0.499999)


def _over(thresholds: Mapping[str, float], scores: Mapping[str, float]) -> list[str]:
    return [name for name, limit in thresholds.items() if name in scores and scores[name] >= limit]


class _Table(BaseModel):
    """One score's thresholds in a policy file."""

    model_config = ConfigDict(extra="forbid", strict=True)

    review: Probability | None = None
    block: Probability | None = None
    clear: Probability | None = None

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.block is not None and (self.review or 0) > self.block:
            raise ValueError("it blocks below its review threshold: swap them")
        return self


def _read(file: Path, scores: Mapping[str, float]) -> tuple[dict[str, _Table], dict[str, _Route]]:
    try:
        document = _lower_case(tomllib.loads(file.read_text(encoding="utf-8-sig")))
        routes = _routes(document.pop(_UNEXAMINED, {}))
        if unknown := [heading for heading in document if heading not in scores]:
            known = ", ".join(f"[{name}]" for name in scores)
            raise ValueError(f"{unknown[0]!r} is not a score's table. The bundle has {known}")
        tables = TypeAdapter(dict[str, _Table]).validate_python(document)
        if any(t.clear is not None for name, t in tables.items() if name != SECOND_OPINION):
            raise ValueError(f"only [{SECOND_OPINION}] takes `clear`")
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
    if not routes and not any(table.model_fields_set for table in tables.values()):
        raise SetupError(f"{file} sets no threshold: {_EXAMPLE}.")
    return tables, routes


def _routes(table: object) -> dict[str, _Route]:
    if not isinstance(table, dict):
        raise ValueError('write [unexamined] on one line and a cause, as in text = "allow", below')
    routes: dict[str, _Route] = {}
    for cause, decision in table.items():
        if cause not in CAUSES:
            raise ValueError(f"{cause!r} is not a cause of [unexamined]: use {', '.join(CAUSES)}")
        if (route := str(decision).lower()) not in get_args(_Route):
            raise ValueError(f'{cause} must be "allow", "review" or "block"')
        routes[cause] = cast(_Route, route)
    return routes


def _lower_case(table: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in table.items():
        if (name := key.lower().replace("-", "_")) in found:
            raise ValueError(f"{name} is set twice: keep one")
        found[name] = _lower_case(value) if isinstance(value, dict) else value
    return found
