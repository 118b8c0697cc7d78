"""Settings of the models. Each field is a CLI flag and a MEMETAG_* variable."""

from pathlib import Path
from typing import Literal

from platformdirs import user_cache_path
from pydantic import Field
from pydantic_settings import BaseSettings, SettingsConfigDict

from memetag.models.assessment import Probability

ENV_PREFIX = "MEMETAG_"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=ENV_PREFIX, env_ignore_empty=True, frozen=True)


class CacheSettings(Settings):
    cache_dir: Path = Field(
        default_factory=lambda: user_cache_path("memetag"),
        description="Where converted models, stored features and local servers are kept.",
    )


class RuntimeSettings(CacheSettings):
    device: Literal["auto", "cpu", "cuda"] = Field(
        default="auto", description="auto is CUDA where there is a card, and the CPU otherwise."
    )
    threads: int | None = Field(
        default=None, ge=1, description="Images worked on at once. By default, one for each core."
    )


class PolicySettings(Settings):
    policy: Path | None = Field(
        default=None,
        description="A TOML file of review and block thresholds for each score. "
        "What it sets wins over the two flags below.",
    )
    review_threshold: Probability | None = Field(
        default=None,
        description="Send to review from this score up. By default, the bundle's thresholds.",
    )
    block_threshold: Probability | None = Field(
        default=None, description="Block from this score up. By default, the model never blocks."
    )


class RegistrySettings(Settings):
    registry: Path | None = Field(
        default=None, description="A folder of bundles, with a pointer to the current one."
    )


class ModelSettings(PolicySettings, RegistrySettings, RuntimeSettings):
    model: Path | None = Field(
        default=None,
        description="A bundle's folder, or its name in the registry. "
        "By default, the registry's current bundle, or the one that ships.",
    )
    gate_sample_rate: Probability = Field(
        default=0.05,
        description="The share of gated-out images that are scored anyway, to count the misses.",
    )
    verdict_text: bool = Field(
        default=True, description="Put the picture's words and its tags in the verdict."
    )
