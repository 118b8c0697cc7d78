"""A frozen CLIP encoder: pictures and texts as unit vectors in one space."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel

from memetag.models.encoders.tokens import Windows
from memetag.models.errors import SetupError
from memetag.models.features import Vectors
from memetag.models.images.decoding import Picture, resize
from memetag.models.runtime.device import Runtime, fingerprint
from memetag.models.runtime.gpu.batched import BatchedNetwork
from memetag.models.runtime.network import Array, CpuNetwork, EightBits, Network

log = logging.getLogger(__name__)

_CONVERSION = 1  # raise it when the conversion or the preprocessing changes
_SENTENCE = "when the meeting that could have been an email runs over"
_AS_FOR_CLIP: tuple[EightBits, EightBits] = ("all", "most")  # in the image and text towers
_GPU_BATCH = 256
_LENGTH_STEP = 16  # texts are padded to a multiple of this, so that a GPU finds equal shapes


class _Shapes(BaseModel):
    side: int
    context: int
    padding_id: int
    causal: bool
    eight_bits: tuple[EightBits, EightBits] = _AS_FOR_CLIP


@dataclass(frozen=True, kw_only=True, eq=False)
class Encoder:
    name: str
    fingerprint: str
    runtime: Runtime
    _shapes: _Shapes
    _windows: Windows
    _length_step: int
    _image: Network
    _text: Network

    @classmethod
    @lru_cache(maxsize=3)  # the gate, MemeTAG and a candidate bundle often name the same one
    def load(cls, name: str, runtime: Runtime) -> Self:
        """`name` is open_clip's architecture, a slash, and a pretrained tag or a file's path."""
        architecture, _, pretrained = name.partition("/")
        if not pretrained:
            raise SetupError(f"{name} is no encoder: write it like ViT-B-32-quickgelu/openai.")
        weights = fingerprint(architecture, _identity(pretrained), _CONVERSION)
        image: Network
        text: Network
        if runtime.batched:
            from memetag.models.encoders.towers import load_tokenizer, load_towers

            pictures, words = load_towers(architecture, pretrained)
            tokenizer, context, padding_id = load_tokenizer(architecture)
            shapes = _Shapes(
                side=pictures.side, context=context, padding_id=padding_id, causal=words.causal
            )
            windows = Windows(tokenizer, context)
            image, text = (
                BatchedNetwork(tower.to(runtime.device, runtime.dtype), runtime.device, _GPU_BATCH)
                for tower in (pictures, words)
            )
        else:
            folder = runtime.converted(
                f"encoder-{weights}", lambda folder: _convert(architecture, pretrained, folder)
            )
            shapes = _Shapes.model_validate_json((folder / "shapes.json").read_bytes())
            windows = Windows.load(folder / "tokenizer.json", shapes.context)
            image, text = CpuNetwork(folder / "image.onnx"), CpuNetwork(folder / "text.onnx")
        step = _LENGTH_STEP if runtime.batched else 1
        unusual = () if shapes.eight_bits == _AS_FOR_CLIP else shapes.eight_bits
        return cls(
            name=name,
            fingerprint=fingerprint(weights, runtime.device, runtime.batched, *unusual),
            runtime=runtime,
            _shapes=shapes,
            _windows=windows,
            _length_step=step if shapes.causal else shapes.context,
            _image=image,
            _text=text,
        )

    def image(self, picture: Picture) -> Vectors:
        # Squeezed to a square, since a centre crop would cut off the caption.
        square = resize(picture, self._shapes.side, self._shapes.side)
        vector: Vectors = _checked(self._image([square]))[0]
        return vector

    def text(self, text: str) -> Vectors:
        """A row for each window of the text."""
        return _checked(self._text([self._padded(window) for window in self._windows(text)]))

    def _padded(self, ids: Array) -> Array:
        padding = min(-len(ids) % self._length_step, self._shapes.context - len(ids))
        return np.pad(ids, (0, padding), constant_values=self._shapes.padding_id)


def as_pretrained(name: str) -> str:
    """The name under which to train on an encoder: with the activation that its weights need.

    open_clip also takes `ViT-B-32/openai`, and runs it with GELU where it learnt with QuickGELU.
    `Encoder.load` takes a name as it stands, since a bundle's heads have learnt those vectors.
    """
    architecture, _, pretrained = name.partition("/")
    if architecture.endswith("-quickgelu"):
        return name
    import open_clip

    if open_clip.get_pretrained_cfg(architecture, pretrained).get("quick_gelu"):
        return f"{architecture}-quickgelu/{pretrained}"
    return name


def _checked(rows: Sequence[Array]) -> Vectors:
    vectors = np.stack(rows).astype(np.float16)
    if not np.isfinite(vectors).all():
        raise FloatingPointError("The encoder gave a value that is not finite.")
    return vectors


def _identity(pretrained: str) -> str:
    if not Path(pretrained).is_file():
        return pretrained
    with Path(pretrained).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _convert(architecture: str, pretrained: str, folder: Path) -> None:
    log.info("Fetching %s and converting it for this CPU, once: about a minute.", architecture)
    from sklearn.datasets import load_sample_images

    from memetag.models.encoders.towers import load_tokenizer, load_towers
    from memetag.models.runtime import int8

    image, text = load_towers(architecture, pretrained)
    tokenizer, context, padding_id = load_tokenizer(architecture)
    tokenizer.save(str(folder / "tokenizer.json"))

    photos = np.stack([resize(p, image.side, image.side) for p in load_sample_images().images])
    in_image = int8.convert(image, photos, None, folder / "image.onnx", "all")
    ids = Windows(tokenizer, context)(_SENTENCE)[0]
    if not text.causal:
        ids = np.pad(ids, (0, context - len(ids)), constant_values=padding_id)
    # With all, one sentence can look faithful while others fall to a cosine of 0.87.
    in_text = int8.convert(
        text, ids[None], context if text.causal else None, folder / "text.onnx", "most"
    )
    shapes = _Shapes(
        side=image.side,
        context=context,
        padding_id=padding_id,
        causal=text.causal,
        eight_bits=(in_image, in_text),
    )
    (folder / "shapes.json").write_text(shapes.model_dump_json())
