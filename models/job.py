"""What goes into the pipeline and what comes out. Importing this does not import torch."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from memetag.models.assessment import Assessment
from memetag.models.captions import Caption
from memetag.models.features import Features
from memetag.models.post import Content


@dataclass(frozen=True, kw_only=True)
class Job:
    content: Content | Caption
    features: Features | None = None  # stored earlier; whatever they lack is computed
    # A "light" job that proves heavy is returned as `Heavy`, with little work done. A "heavy" one
    # runs on the caller's thread, so that it takes none of the pipeline's.
    lane: Literal["any", "light", "heavy"] = "any"


@dataclass(frozen=True, kw_only=True)
class Outcome:
    features: Features
    assessment: Assessment
    encoded: bool  # OCR or an encoder ran, so the features are new and worth storing
    seconds: Mapping[str, float]  # by stage


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - start
