"""What the gate and MemeTAG share: a small network on the vectors of picture and words."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import PositiveInt
from safetensors import SafetensorError
from threadpoolctl import threadpool_limits

from memetag.models.budget import Budget
from memetag.models.bundles.manifest import DetectorSpec, Frozen
from memetag.models.detectors.detector import Detector, Finding, summarised
from memetag.models.detectors.layers import Forward, plain_head
from memetag.models.encoders.clip import Clip
from memetag.models.encoders.encoder import PictureEncoder, TextEncoder
from memetag.models.encoders.text_model import TextModel, TextModelSpec
from memetag.models.errors import BundleError
from memetag.models.features import Frame, Vectors
from memetag.models.runtime.device import Runtime


@dataclass(frozen=True, kw_only=True)
class Pair:
    image: Vectors  # (width,)
    text: Vectors  # (windows, width): a long text is cut into windows that fit the encoder
    words: str = field(default="", repr=False)

    @property
    def summary(self) -> NDArray[np.float32]:
        return summarised([self.image[None], self.text])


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
    def __init__(
        self,
        spec: DetectorSpec,
        files: Mapping[str, bytes],
        runtime: Runtime,
        forward: Forward,
        shapes: Mapping[str, tuple[int, ...]],
    ) -> None:
        """`shapes` are those that the manifest gives some of the weights."""
        super().__init__(spec, files, runtime)
        options = PairOptions.model_validate(spec.options)
        threadpool_limits(1, "blas")  # each core has a post of its own
        self.weights = _weights(files[spec.files[0]], forward, options.widths, shapes)
        if runtime.batched:
            from memetag.models.detectors.batched import batched_head

            self.network = batched_head(forward, self.weights, options.widths, runtime)
        else:
            self.network = plain_head(forward, self.weights)
        with ThreadPoolExecutor(1) as beside:
            text_model = options.text_model
            loading = text_model and beside.submit(TextModel.load, text_model, files, runtime)
            clip = Clip.load(options.encoder, runtime)
        words = loading.result().windows if loading else clip.text
        self.encoders = self.inputs = PairEncoders(clip.picture, words)

    def detect(self, frames: Sequence[Frame], budget: Budget) -> list[Finding]:
        return self.findings([self.inputs.pair(frame) for frame in frames])

    @abstractmethod
    def findings(self, pairs: list[Pair]) -> list[Finding]:
        """One for each pair."""


def _weights(
    file: bytes, forward: Forward, widths: tuple[int, int], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, NDArray[np.float32]]:
    misfit = BundleError("The weights do not fit the manifest: copy the bundle again.")
    try:
        weights = {k: v.astype(np.float32) for k, v in safetensors.numpy.load(file).items()}
        forward(weights, *(np.ones((1, width), np.float32) for width in widths))
        if any(weights[name].shape != shape for name, shape in shapes.items()):
            raise misfit
    except (SafetensorError, KeyError, ValueError) as error:
        raise misfit from error
    return weights
