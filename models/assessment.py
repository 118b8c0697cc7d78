"""What a bundle makes of a post's content, before any policy is applied."""

from typing import Annotated

from pydantic import BaseModel, Field

Probability = Annotated[float, Field(ge=0, le=1)]


class GateResult(BaseModel, frozen=True, allow_inf_nan=False):
    score: Probability = Field(description="The chance that the image is a meme.")
    distance: float = Field(description="Between the picture and its words, in the gate.")


class Pdq(BaseModel, frozen=True):
    """Meta's perceptual hash of the first frame, in ThreatExchange's form."""

    hash: str = Field(pattern=r"^[0-9a-f]{64}$")
    quality: int = Field(ge=0, le=100, description="Under 50, the picture is too plain to match.")
    # Of the file's own pixels, where EXIF turns them or some are transparent. Lists hold these.
    stored: tuple["Pdq", ...] = ()


class Assessment(BaseModel, frozen=True, allow_inf_nan=False):
    """It holds no number that is not finite, so it is always safe to cache and publish."""

    text: str = ""
    unexamined: tuple[str, ...] = ()
    is_meme: bool | None = None
    gate: GateResult | None = None
    scores: dict[str, Probability] = {}
    labels: dict[str, str] = {}
    tags: tuple[str, ...] = ()
    pdq: Pdq | None = None
    # The scores from behind the gate, for an image that it dropped and that fell in the sample.
    gated_out: dict[str, Probability] = {}
