"""A bundle's manifest: its detectors, how to read their scores, and where they came from."""

import math
from collections import Counter
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

from memetag.models.assessment import Probability

MEME = "meme"  # the gate's score. It is the verdict's `gate`, and is not among its `scores`.

FileName = Annotated[str, Field(pattern=r"^[\w][\w.-]*$")]
Name = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,63}$")]  # it may be a metric's label
# The frames that a detector sees: all of them, those with words, or those that pass the gate.
Needs = Literal["picture", "words", "meme"]


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Calibration(Frozen):
    """Platt scaling, fitted on validation data. By default, a margin is read as a logit."""

    slope: float = 1
    intercept: float = 0

    def __call__(self, margin: float) -> float:
        return round(0.5 + 0.5 * math.tanh((self.slope * margin + self.intercept) / 2), 6)


class Score(Frozen):
    threshold: Probability  # for review; or, for the gate, to pass
    calibration: Calibration = Calibration()
    caption: Calibration | None = None  # in place of `calibration`, for what a poster typed
    false_positive_rate: Probability | None = None  # on harmless validation rows, at the threshold
    validation: dict[str, float] = {}

    def of(self, margin: float, *, caption: bool = False) -> float:
        return (self.caption if caption and self.caption else self.calibration)(margin)


class DetectorSpec(Frozen):
    name: Name  # its stage in the metrics
    kind: str  # the class that runs it
    needs: Needs
    scores: dict[Name, Score] = Field(min_length=1)
    files: list[FileName] = []
    options: dict[str, JsonValue] = {}  # whatever else its kind needs
    # A label that is listed here is given only where one of these scores is over its threshold.
    labels_if: dict[str, list[Name]] = {}
    correction: FileName | None = None  # what refreshes have added to its margins
    memory: FileName | None = None  # where its training rows lay, so a refresh can spare them
    about: str = ""  # for the model card
    trained_on: dict[str, int] = {}  # training rows by source

    @property
    def all_files(self) -> list[str]:
        return [*self.files, *filter(None, [self.correction, self.memory])]


class Manifest(Frozen):
    format_version: Literal[2] = 2
    name: str
    detectors: list[DetectorSpec]
    risk: Literal["scaled", "highest"] = "scaled"  # format 1 has one threshold, and needs no scale
    checksums: dict[FileName, str] = {}  # sha256 by file
    # The scores of harmless memes, one for each percentile of risk. Until a process has seen
    # traffic of its own, these tell it which memes are the doubtful ones.
    ordinary: list[dict[Name, Probability]] = []

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        names = Counter(f"detector {spec.name}" for spec in self.detectors)
        names.update(f"score {score}" for spec in self.detectors for score in spec.scores)
        if twice := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"the {twice[0]} is listed twice")
        if not self.scores or "unexamined" in self.scores:
            raise ValueError("a bundle needs a score, and none may be called unexamined")
        return self

    @property
    def gate(self) -> DetectorSpec | None:
        return next((spec for spec in self.detectors if MEME in spec.scores), None)

    @property
    def scores(self) -> dict[str, Score]:
        """Those that a verdict can have."""
        return {n: s for spec in self.detectors for n, s in spec.scores.items() if n != MEME}

    @property
    def thresholds(self) -> dict[str, float]:
        return {name: score.threshold for name, score in self.scores.items()}
