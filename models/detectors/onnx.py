"""Detectors that are one ONNX network, with a logit for each score. They run on the CPU."""

from collections.abc import Mapping, Sequence

import numpy as np
from pydantic import PositiveInt
from tokenizers import Tokenizer

from memetag.models.budget import Budget
from memetag.models.bundles.manifest import DetectorSpec, Frozen
from memetag.models.detectors.detector import Detector, Finding
from memetag.models.encoders.encoder import PictureEncoder
from memetag.models.encoders.tokens import OncePerWindow, Windows
from memetag.models.features import Frame
from memetag.models.runtime.device import Runtime, fingerprint
from memetag.models.runtime.network import Array, CpuNetwork

_SECONDS_FOR_EACH_TOKEN = 1e-4


class OnnxPicture(Detector):
    """From (1, 3, side, side) RGB, from 0 to 1, to (1, scores). It needs no words."""

    kind = "onnx_picture"

    class Options(Frozen):
        side: PositiveInt

    def __init__(self, spec: DetectorSpec, files: Mapping[str, bytes], runtime: Runtime) -> None:
        super().__init__(spec, files, runtime)
        side, model = self.Options.model_validate(spec.options).side, files[spec.files[0]]
        network = CpuNetwork(model)
        # As an encoder, it runs while the frame is decoded, and its logits are stored.
        self._logits = PictureEncoder(
            fingerprint=fingerprint(model, side),
            side=side,
            network=lambda squares: network(
                [x.transpose(2, 0, 1) / np.float32(255) for x in squares]
            ),
        )
        self.encoders = [self._logits]

    def detect(self, frames: Sequence[Frame], budget: Budget) -> list[Finding]:
        return [_worst(self.spec, list(f.vectors[self._logits.fingerprint])) for f in frames]


class OnnxText(Detector):
    """From (1, tokens) ids to (1, scores). Its files are the network and its tokenizer."""

    kind = "onnx_text"

    class Options(Frozen):
        window: PositiveInt  # in tokens

    def __init__(self, spec: DetectorSpec, files: Mapping[str, bytes], runtime: Runtime) -> None:
        super().__init__(spec, files, runtime)
        network, tokenizer = (files[name] for name in spec.files)
        window = self.Options.model_validate(spec.options).window
        self._network = CpuNetwork(network)
        self._windows = Windows(Tokenizer.from_buffer(tokenizer), window)

    def detect(self, frames: Sequence[Frame], budget: Budget) -> list[Finding]:
        network = OncePerWindow(self._network, budget, _SECONDS_FOR_EACH_TOKEN)
        texts = dict.fromkeys(frame.text for frame in frames)
        found = {text: _worst(self.spec, network(self._windows(text))) for text in texts}
        return [found[frame.text] for frame in frames]


def _worst(spec: DetectorSpec, rows: Sequence[Array]) -> Finding:
    logits = np.reshape(rows, (len(rows), -1)).max(axis=0)
    return Finding(dict(zip(spec.scores, logits.tolist(), strict=True)))
