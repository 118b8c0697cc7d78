"""What every detector is. A subclass that names a `kind` can be listed in a manifest."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import ClassVar

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import ValidationError

from memetag.models.budget import Budget
from memetag.models.bundles.manifest import DetectorSpec
from memetag.models.encoders.encoder import Encoder
from memetag.models.errors import BundleError, first_problem
from memetag.models.features import Frame, Vectors
from memetag.models.runtime.device import Runtime

_KINDS: dict[str, type["Detector"]] = {}


@dataclass(frozen=True)
class Finding:
    """What a detector makes of one frame."""

    margins: Mapping[str, float]  # by score, before calibration
    labels: Mapping[str, str] = field(default_factory=dict)
    tags: tuple[str, ...] = ()
    distance: float = 0  # the gate's
    evidence: Mapping[str, str] = field(default_factory=dict)  # by score; else all of the words
    language: str | None = None


class Detector(ABC):
    """The pipeline fills in the vectors of `encoders`, and calls `detect` from many threads."""

    encoders: Sequence[Encoder] = ()
    kind: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            _KINDS[cls.kind] = cls

    def __init__(self, spec: DetectorSpec, files: Mapping[str, bytes], runtime: Runtime) -> None:
        self.spec = spec
        self.correction = safetensors.numpy.load(files[spec.correction]) if spec.correction else {}

    @abstractmethod
    def detect(self, frames: Sequence[Frame], budget: Budget) -> list[Finding]:
        """A finding for each of one post's frames. Work that grows with them spends `budget`."""

    def summary(self, frame: Frame) -> NDArray[np.float32]:
        """The frame as one vector, from which a refresh learns to correct the margins."""
        return summarised(frame.vectors[encoder.fingerprint] for encoder in self.encoders)

    def scores(self, frame: Frame, finding: Finding, *, caption: bool = False) -> dict[str, float]:
        """The finding's margins, corrected and calibrated."""
        shifts = dict.fromkeys(self.spec.scores, 0.0)
        if self.correction:
            found = self.correction["weight"] @ self.summary(frame) + self.correction["bias"]
            shifts = dict(zip(self.spec.scores, found.tolist(), strict=True))
        margins = finding.margins.items()
        return {n: self.spec.scores[n].of(m + shifts[n], caption=caption) for n, m in margins}


def summarised(vectors: Iterable[Vectors]) -> NDArray[np.float32]:
    """The mean row of each encoder, end to end."""
    return np.concatenate([rows.mean(axis=0, dtype=np.float32) for rows in vectors])


def load_detector(spec: DetectorSpec, files: Mapping[str, bytes], runtime: Runtime) -> Detector:
    """A bundle names a kind and never a module, so opening one runs no code of its own."""
    if spec.kind not in _KINDS:
        for plugin in entry_points(group="memetag.detectors", name=spec.kind):
            plugin.load()
    if spec.kind not in _KINDS:
        raise BundleError(
            f"The bundle needs a detector of kind {spec.kind!r}: install it, or upgrade memetag."
        )
    try:
        return _KINDS[spec.kind](spec, files, runtime)
    except ValidationError as error:
        raise BundleError(f"The {spec.name} detector's options: {first_problem(error)}.") from error
