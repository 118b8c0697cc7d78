"""A bundle's trained parts, loaded: from embeddings and text to calibrated scores."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import safetensors.torch
import torch
from safetensors import SafetensorError
from tokenizers import Tokenizer
from torch import nn

from memetag.models.assessment import GateResult
from memetag.models.budget import Budget
from memetag.models.bundles.bundle import GATE, HATE_SPEECH, HATE_SPEECH_TOKENIZER, MEMETAG, Bundle
from memetag.models.bundles.manifest import GatePart, MemeTagPart
from memetag.models.detectors.gate import CcaSvmGate, SiameseGate, gate_inputs
from memetag.models.detectors.memetag import MemeTag
from memetag.models.encoders.tokens import OncePerWindow, Windows
from memetag.models.errors import BundleError
from memetag.models.features import Embedding
from memetag.models.runtime.network import CpuNetwork

_TAGS = 5
_SECONDS_FOR_EACH_TOKEN = 1e-4  # in the text model
_Module = TypeVar("_Module", bound=nn.Module)


@dataclass(frozen=True, kw_only=True)
class MemeResult:
    harmful: float
    labels: dict[str, str]
    tags: tuple[str, ...]


class TextModel:
    """The small transformer behind `hate_speech`. It is in 8 bits, and always on the CPU."""

    def __init__(self, network: bytes, tokenizer: bytes, window: int) -> None:
        self._network = CpuNetwork(network)
        self._windows = Windows(Tokenizer.from_buffer(tokenizer), window)

    def margin(self, *texts: str, budget: Budget | None = None) -> float:
        """Of the texts' worst window: of all, or of those that `budget` covers."""
        budget = budget or Budget(seconds=math.inf)
        network = OncePerWindow(self._network, budget, _SECONDS_FOR_EACH_TOKEN)
        windows = [window for text in dict.fromkeys(texts) for window in self._windows(text)]
        return max(float(logit) for logit in network(windows))


class Heads:
    def __init__(self, bundle: Bundle, device: str) -> None:
        self._manifest = manifest = bundle.manifest
        self._device = device
        self._gate = load_gate(manifest.gate, bundle.files[GATE]).to(device)
        self._memetag = load_memetag(manifest.memetag, bundle.files[MEMETAG]).to(device)
        self._text = manifest.hate_speech and TextModel(
            bundle.files[HATE_SPEECH],
            bundle.files[HATE_SPEECH_TOKENIZER],
            manifest.hate_speech.window,
        )

    @torch.inference_mode()
    def gate(self, embeddings: Sequence[Embedding]) -> list[GateResult]:
        if not embeddings:
            return []
        margins, distances = self._gate(*(x.to(self._device) for x in gate_inputs(embeddings)))
        return [
            GateResult(score=self._manifest.gate.calibration(margin), distance=round(distance, 4))
            for margin, distance in zip(margins.tolist(), distances.tolist(), strict=True)
        ]

    @torch.inference_mode()
    def memetag(self, embeddings: Sequence[Embedding]) -> list[MemeResult]:
        if not embeddings:
            return []
        part = self._manifest.memetag
        margins, cosines, tag = self._memetag.worst_windows(embeddings)
        nearest = self._memetag.nearest_tags(tag, _TAGS).tolist()
        chosen = {
            task: [classes[i] for i in cosine.argmax(dim=1).tolist()]
            for (task, classes), cosine in list(zip(part.tasks.items(), cosines, strict=True))[1:]
        }
        return [
            MemeResult(
                harmful=part.calibration(margin),
                labels={task: labels[row] for task, labels in chosen.items()},
                tags=tuple(part.tags[i] for i in nearest[row]),
            )
            for row, margin in enumerate(margins.tolist())
        ]

    def hate_speech(self, *texts: str, budget: Budget | None = None) -> float | None:
        """None if the bundle has no text model."""
        if not (self._text and self._manifest.hate_speech):
            return None
        return self._manifest.hate_speech.calibration(self._text.margin(*texts, budget=budget))


def serialise(module: nn.Module, dtype: torch.dtype = torch.float16) -> bytes:
    state = module.state_dict()
    return safetensors.torch.save({k: v.to("cpu", dtype).contiguous() for k, v in state.items()})


def load_gate(part: GatePart, weights: bytes) -> nn.Module:
    if part.kind == "siamese":
        return _filled(lambda: SiameseGate(part.width), weights)
    return _filled(lambda: CcaSvmGate(part.width, part.components, part.support_vectors), weights)


def load_memetag(part: MemeTagPart, weights: bytes) -> MemeTag:
    classes = [len(names) for names in part.tasks.values()]
    return _filled(lambda: MemeTag(part.width, part.shared_width, classes, len(part.tags)), weights)


def _filled(build: Callable[[], _Module], weights: bytes) -> _Module:
    with torch.random.fork_rng(devices=[]):  # loading must not disturb the caller's seed
        module = build()
    try:
        module.load_state_dict(safetensors.torch.load(weights))
    except (SafetensorError, RuntimeError) as error:
        raise BundleError("The weights do not fit the manifest: copy the bundle again.") from error
    return module.eval()
