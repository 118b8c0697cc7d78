"""Settings of the trainer. Each field is a CLI flag and a MEMETAG_* variable."""

from pathlib import Path
from typing import Literal

from pydantic import Field, SecretStr

from memetag.models.settings import RuntimeSettings

DEFAULT_ENCODER = "ViT-B-32-quickgelu/openai"


class TrainSettings(RuntimeSettings):
    seed: int = Field(default=0, ge=0, lt=2**32, description="The same seed gives the same bundle.")
    false_positive_rate: float = Field(
        default=0.15,
        gt=0,
        lt=1,
        description="The share of harmless validation memes that the review thresholds may flag.",
    )
    encoder: str | None = Field(
        default=None,
        description="MemeTAG's open_clip encoder, as ARCHITECTURE/TAG or ARCHITECTURE/FILE. "
        f"By default, that of --from, or {DEFAULT_ENCODER}.",
    )
    gate_encoder: str | None = Field(
        default=None, description="The gate's encoder. By default, as for --encoder."
    )
    gate: Literal["siamese", "cca"] = Field(default="siamese", description="Which gate to train.")
    gate_recall: float = Field(
        default=0.99,
        gt=0,
        le=1,
        description="The share of validation memes that the gate passes.",
    )
    epochs: int = Field(default=4, ge=1, description="MemeTAG's passes over the data.")
    margin: float = Field(default=0.1, ge=0, le=1, description="ArcFace's m, in radians.")
    reconstruction: float = Field(
        default=0.5, ge=0, lt=1, description="λ, the weight of the reconstruction loss."
    )
    atin_heads: int = Field(default=8, ge=1, description="ATIN's attention heads.")
    keywords: Literal["clip", "column", "local", "endpoint"] = Field(
        default="clip",
        description="From CLIP against a vocabulary, the `keywords` column, or a vision-language "
        "model, run here or behind an OpenAI-compatible endpoint.",
    )
    vocabulary: Path | None = Field(
        default=None, description="A file with a keyword on each line, for --keywords clip."
    )
    vlm: str = Field(
        default="HuggingFaceTB/SmolVLM-256M-Instruct", description="The vision-language model."
    )
    vlm_url: str | None = Field(
        default=None, description="The endpoint's base URL, such as http://localhost:8000/v1."
    )
    vlm_key: SecretStr | None = Field(default=None, description="The endpoint's API key.")
    text_model: str = Field(
        default="sentence-transformers/all-MiniLM-L12-v2",
        description="The transformer to fine-tune for hate_speech: a hub name or a folder.",
    )
    text_epochs: int = Field(default=2, ge=1, description="Its passes over the texts.")
    text_learning_rate: float = Field(default=1e-4, gt=0, description="Its peak learning rate.")
