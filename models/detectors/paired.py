"""What the gate and MemeTAG share: a small torch network on the vectors of picture and words."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from pydantic import PositiveInt
from safetensors import SafetensorError
from torch import Tensor, nn

from memetag.models.budget import Budget
from memetag.models.bundles.manifest import DetectorSpec, Frozen
from memetag.models.detectors.detector import Detector, Finding
from memetag.models.encoders.clip import Clip
from memetag.models.encoders.encoder import PictureEncoder, TextEncoder
from memetag.models.encoders.text_model import TextModel, TextModelSpec
from memetag.models.errors import BundleError
from memetag.models.features import Frame, Vectors
from memetag.models.runtime.batcher import Batcher
from memetag.models.runtime.device import Runtime

_GPU_BATCH = 256
_Module = TypeVar("_Module", bound=nn.Module)


@dataclass(frozen=True, kw_only=True)
class Pair:
    image: Vectors  # (width,)
    text: Vectors  # (windows, width): a long text is cut into windows that fit the encoder
    words: str = field(default="", repr=False)

    @property
    def summary(self) -> NDArray[np.float32]:
        """As `Detector.summary` gives it."""
        return np.concatenate([self.image, self.text.mean(axis=0, dtype=np.float32)])


class PairEncoders(NamedTuple):
    picture: PictureEncoder
    text: TextEncoder

    def pair(self, frame: Frame) -> Pair:
        image, text = (frame.vectors[e.fingerprint] for e in self)
        return Pair(image=image[0], text=text, words=frame.text)


class PairOptions(Frozen):
    encoder: str  # open_clip's name
    width: PositiveInt
    text_model: TextModelSpec | None = None  # without one, the words go through CLIP too
    text_width: PositiveInt | None = None

    @property
    def widths(self) -> tuple[int, int]:
        return self.width, self.text_width or self.width


class PairDetector(Detector):
    def __init__(self, spec: DetectorSpec, files: Mapping[str, bytes], runtime: Runtime) -> None:
        super().__init__(spec, files, runtime)
        options = PairOptions.model_validate(spec.options)
        clip = Clip.load(options.encoder, runtime)
        words = options.text_model and TextModel.load(options.text_model, files, runtime).windows
        self.encoders = self.inputs = PairEncoders(clip.picture, words or clip.text)
        self._run: Callable[[list[Pair]], list[Finding]] = torch.inference_mode()(self.findings)
        if runtime.batched:
            self._run = Batcher(self._run, lambda _: None, _GPU_BATCH)

    def detect(self, frames: Sequence[Frame], budget: Budget) -> list[Finding]:
        return self._run([self.inputs.pair(frame) for frame in frames])

    @abstractmethod
    def findings(self, pairs: list[Pair]) -> list[Finding]:
        """On a GPU, the pairs are from many posts."""


class Standardise(nn.Module):
    """An encoder's vectors sit in a narrow cone. This centres and spreads them."""

    mean: Tensor
    spread: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("spread", torch.ones(()))

    def fit(self, x: Tensor) -> None:
        self.mean.copy_(x.mean(dim=0))
        self.spread.copy_((x - self.mean).std().clamp(min=1e-3))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.spread


def serialise(module: nn.Module, dtype: torch.dtype = torch.float16) -> bytes:
    state = module.state_dict()
    return safetensors.torch.save({k: v.to("cpu", dtype).contiguous() for k, v in state.items()})


def filled(build: Callable[[], _Module], weights: bytes) -> _Module:
    with torch.random.fork_rng(devices=[]):  # loading must not disturb the caller's seed
        module = build()
    try:
        module.load_state_dict(safetensors.torch.load(weights))
    except (SafetensorError, RuntimeError) as error:
        raise BundleError("The weights do not fit the manifest: copy the bundle again.") from error
    return module.eval()
