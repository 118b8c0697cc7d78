"""Settings of the models. Each field is a CLI flag and a MEMETAG_* variable."""

import re
from pathlib import Path
from typing import Literal, Self

from platformdirs import user_cache_path
from pydantic import Field, SecretStr, field_validator, model_validator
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
        default="auto", description="auto is CUDA where a card passes its check, or else the CPU."
    )
    threads: int | None = Field(
        default=None, ge=1, description="Images worked on at once. By default, one for each core."
    )


class PolicySettings(Settings):
    policy: Path | None = Field(
        default=None,
        description="A TOML file of review and block thresholds for each score, and of the "
        "decision for each cause of `unexamined`. What it sets wins over the two flags below.",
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


class OpinionSettings(Settings):
    second_opinion_url: str | None = Field(
        default=None,
        description="An OpenAI-compatible endpoint, such as http://localhost:8000/v1, which is "
        "sent the doubtful memes. By default, none: no picture leaves.",
    )
    second_opinion_model: str | None = Field(
        default=None, description="The name of its vision-language model."
    )
    second_opinion_key: SecretStr | None = Field(
        default=None, description="Its API key. Prefer the variable: flags show in `ps`."
    )
    second_opinion_policy: Path | None = Field(
        default=None, description="A text file of your rules, in plain words. By default, ours."
    )
    second_opinion_share: Probability = Field(
        default=0.1, description="The share of memes to send: the unflagged of highest risk."
    )
    second_opinion_per_minute: int = Field(
        default=120, ge=1, description="The most requests that one process sends in a minute."
    )
    second_opinion_connections: int = Field(
        default=16, ge=1, le=512, description="The most that it has open at once."
    )
    second_opinion_timeout: float = Field(
        default=15, gt=0, le=120, description="Seconds after which the first verdict stands."
    )

    @field_validator("second_opinion_url")
    @classmethod
    def _base_url(cls, url: str | None) -> str | None:
        if url and not re.fullmatch(r"(?i)https?://[^\s/@?#]+(/[^\s?#]*)?", url):
            raise ValueError("give http(s)://HOST[:PORT]/v1, with no password and no query")
        return url.rstrip("/").removesuffix("/chat/completions") if url else None

    @model_validator(mode="after")
    def _with_model(self) -> Self:
        if self.second_opinion_url and not self.second_opinion_model:
            raise ValueError("--second-opinion-url needs --second-opinion-model.")
        return self


class ModelSettings(OpinionSettings, PolicySettings, RegistrySettings, RuntimeSettings):
    model: Path | None = Field(
        default=None,
        description="A bundle's folder, or its name in the registry. "
        "By default, the registry's current bundle, or the one that ships.",
    )
    processes: int | None = Field(
        default=None,
        ge=1,
        description="Processes that share the threads in `scan` and a worker, each with its own "
        "models. By default, one for each 8 cores, or for each core with a GPU, as memory allows.",
    )
    gate_sample_rate: Probability = Field(
        default=0.05,
        description="The share of gated-out images that are scored anyway, to count the misses.",
    )
    verdict_text: bool = Field(
        default=True,
        description="Put the picture's words, its tags and the quoted evidence in the verdict.",
    )
