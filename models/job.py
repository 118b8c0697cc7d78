"""What goes into the pipeline and what comes out. Importing this does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass

from memetag.models.assessment import Assessment
from memetag.models.features import Features
from memetag.models.post import Content


@dataclass(frozen=True, kw_only=True)
class Job:
    content: Content
    features: Features | None = None  # stored earlier; whatever they lack is computed


@dataclass(frozen=True, kw_only=True)
class Outcome:
    features: Features
    assessment: Assessment
    encoded: bool  # OCR or an encoder ran, so the features are new and worth storing
    seconds: Mapping[str, float]  # by stage
