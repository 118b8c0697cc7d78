"""Settings of the trainer. Each field is a CLI flag and a MEMETAG_* variable."""

from pathlib import Path
from typing import Literal

from pydantic import Field, SecretStr

from memetag.models.settings import RuntimeSettings

DEFAULT_ENCODER = "ViT-B-32-quickgelu/openai"
FALSE_POSITIVE_RATE = 0.03

_NEW_PARTS = {"encoder", "gate_encoder", "gate", "words_from", "text_model"}
_FOR_THRESHOLDS = {"false_positive_rate", "ordinary", "typed"}
_FOR_A_REFRESH = {"seed", "afresh", "vlm", "vlm_url", "vlm_key", *_FOR_THRESHOLDS}


def _names(listed: str) -> set[str]:
    return {name.strip() for name in listed.split(",")} - {""}


class TrainSettings(RuntimeSettings):
    seed: int = Field(default=0, ge=0, lt=2**32, description="The same seed gives the same bundle.")
    afresh: bool = Field(
        default=False,
        description="With --from, train anew each part that there is data for, and keep the "
        "others. A new encoder, gate or text model implies it.",
    )
    false_positive_rate: float | None = Field(
        default=None,
        gt=0,
        lt=1,
        description="The share of harmless memes that the scores together may flag. "
        f"By default {FALSE_POSITIVE_RATE}, and a refresh keeps its thresholds.",
    )
    ordinary: str = Field(
        default="",
        description="The sources, with commas between, whose harmless memes are like your traffic "
        "and set the thresholds. By default, all.",
    )
    typed: str = Field(
        default="",
        description="The sources whose harmless validation texts are like your posts' captions. "
        "They set the calibration for captions. By default, captions have none of their own.",
    )
    words_from: Literal["text-model", "clip"] = Field(
        default="text-model",
        description="What encodes the words for the gate and MemeTAG. With no text model, CLIP.",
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
    shared_width: int = Field(default=1024, ge=16, description="Of MemeTAG's hidden layers.")
    linear_weight: float = Field(
        default=2,
        ge=0,
        description="The weight of a linear model beside MemeTAG's network. The paper has none.",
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
        default="sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        description="The transformer to fine-tune on texts: a hub name or a folder.",
    )
    warm_up: list[Path] = Field(
        default=[],
        description="Labelled texts for one pass before the data, such as public corpora. "
        "Repeat it for more stages, each of which learns more slowly.",
    )
    text_epochs: int = Field(default=2, ge=1, description="Its passes over the texts.")
    text_learning_rate: float = Field(default=1.5e-4, gt=0, description="Its peak learning rate.")

    @property
    def ordinary_sources(self) -> set[str]:
        return _names(self.ordinary)

    @property
    def typed_sources(self) -> set[str]:
        return _names(self.typed)

    @property
    def trains_afresh(self) -> bool:
        return self.afresh or bool(self._changed & _NEW_PARTS)

    @property
    def only_for_afresh(self) -> list[str]:
        """The flags that were given and that a refresh has no use for."""
        unused = self._changed - _FOR_A_REFRESH - RuntimeSettings.model_fields.keys()
        return sorted(f"--{name.replace('_', '-')}" for name in unused)

    @property
    def _changed(self) -> set[str]:
        return set(self.model_dump(exclude_defaults=True))
