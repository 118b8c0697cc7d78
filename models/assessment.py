"""What a bundle makes of a post's content, before any policy is applied."""

from typing import Annotated

from pydantic import BaseModel, Field

Probability = Annotated[float, Field(ge=0, le=1)]
_BASE64 = r"([A-Za-z0-9+/]{4})+([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"
# A picture as `bank/embedding.py` gives it: the name of its kind, and its bytes.
Embedding = Annotated[str, Field(pattern=f"^[a-z0-9]+:{_BASE64}$", max_length=1024)]
NO_CLASS = "(none)"  # a task's class for posts that it does not apply to, left out of `labels`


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
    evidence: dict[str, str] = {}  # by score, the words that scored highest
    language: str | None = None
    labels: dict[str, str] = {}
    tags: tuple[str, ...] = ()
    pdq: Pdq | None = None
    embedding: Embedding | None = None  # of the first frame with words
    # The scores from behind the gate, for an image that it dropped and that fell in the sample.
    gated_out: dict[str, Probability] = {}
