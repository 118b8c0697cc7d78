"""A bundle's manifest: what its weights are, how to read their scores, and where they came from."""

import math
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from memetag.models.assessment import Probability


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Calibration(_Model):
    """Platt scaling, fitted on validation data."""

    slope: float
    intercept: float

    def __call__(self, margin: float) -> float:
        return round(0.5 + 0.5 * math.tanh((self.slope * margin + self.intercept) / 2), 6)


class Part(_Model):
    calibration: Calibration
    trained_on: dict[str, int]  # training rows by source
    validation: dict[str, float]


class GatePart(Part):
    kind: Literal["siamese", "cca"]
    encoder: str
    width: PositiveInt
    threshold: Probability
    memes_are: Literal["near", "far"]
    components: int = 0  # of the CCA gate
    support_vectors: int = 0


class MemeTagPart(Part):
    encoder: str
    width: PositiveInt
    shared_width: PositiveInt
    tasks: dict[str, list[str]]  # the classes of each, in the order of the heads
    tags: list[str]
    keywords_from: str


class HateSpeechPart(Part):
    base_model: str
    window: PositiveInt  # in tokens


class Manifest(_Model):
    format_version: Literal[1] = 1
    name: str
    gate: GatePart
    memetag: MemeTagPart
    hate_speech: HateSpeechPart | None
    review_threshold: Probability
    false_positive_rate: Probability  # that the threshold was chosen for
    checksums: dict[Annotated[str, Field(pattern=r"^[\w][\w.-]*$")], str] = {}  # sha256 by file
