"""A frozen CLIP encoder: pictures and texts as unit vectors in one space."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
from pydantic import BaseModel

from memetag.models.encoders.encoder import PictureEncoder, TextEncoder
from memetag.models.encoders.tokens import Windows
from memetag.models.errors import SetupError
from memetag.models.images.decoding import resize
from memetag.models.runtime.device import Runtime, fingerprint
from memetag.models.runtime.network import Array, CpuNetwork, EightBits, Network
from memetag.models.runtime.once import once

log = logging.getLogger(__name__)

_CONVERSION = 1  # raise it when the conversion or the preprocessing changes
_SENTENCE = "when the meeting that could have been an email runs over"
_SECONDS_FOR_EACH_TOKEN = 2.2e-4
_LENGTH_STEP = 16  # texts are padded to a multiple of this, so that a GPU finds equal shapes

_In = TypeVar("_In")
_Out = TypeVar("_Out")


class _Shapes(BaseModel):
    side: int
    context: int
    padding_id: int
    causal: bool
    eight_bits: tuple[EightBits, EightBits] = ("none", "none")  # in the image and text towers


@dataclass(frozen=True, kw_only=True, eq=False)
class Clip:
    name: str
    picture: PictureEncoder
    _text: Callable[[], TextEncoder]

    @property
    def text(self) -> TextEncoder:
        """A row for each window. A card loads its network here, and a CPU on first use."""
        return self._text()

    @classmethod
    @lru_cache(maxsize=3)  # the gate, MemeTAG and a candidate bundle often name the same one
    def load(cls, name: str, runtime: Runtime) -> Self:
        """`name` is open_clip's architecture, a slash, and a pretrained tag or a file's path."""
        architecture, _, pretrained = name.partition("/")
        if not pretrained:
            raise SetupError(f"{name} is no encoder: write it like ViT-B-32-quickgelu/openai.")
        weights = fingerprint(architecture, _identity(pretrained), _CONVERSION)
        image: Network
        text: Callable[[], Network]
        windows: Callable[[str], Sequence[Array]]
        if runtime.batched:
            from memetag.models.encoders.towers import load_tokenizer, load_towers

            pictures, words = load_towers(architecture, pretrained)
            tokenizer, context, padding_id = load_tokenizer(architecture)
            shapes = _Shapes(
                side=pictures.side, context=context, padding_id=padding_id, causal=words.causal
            )
            windows = Windows(tokenizer, context)
            image = pictures.batched(runtime)
            lengths = [context, *range(_LENGTH_STEP, context if words.causal else 0, _LENGTH_STEP)]
            # Loaded again, since most bundles never use this tower.
            text = lambda: load_towers(architecture, pretrained)[1].batched(runtime, lengths)  # noqa: E731
        else:
            folder = runtime.converted(
                f"encoder-{weights}", lambda folder: _convert(architecture, pretrained, folder)
            )
            shapes = _Shapes.model_validate_json((folder / "shapes.json").read_bytes())
            windows = _lazy(lambda: Windows.load(folder / "tokenizer.json", shapes.context))
            image = CpuNetwork(folder / "image.onnx")
            text = partial(_lazy, lambda: CpuNetwork(folder / "text.onnx"))
        step = shapes.context if not shapes.causal else _LENGTH_STEP if runtime.batched else 1

        def padded(ids: Array) -> Array:
            padding = min(-len(ids) % step, shapes.context - len(ids))
            return np.pad(ids, (0, padding), constant_values=shapes.padding_id)

        form = (weights, runtime.device, runtime.batched, shapes.eight_bits)
        return cls(
            name=name,
            picture=PictureEncoder(
                fingerprint=fingerprint("picture", *form), side=shapes.side, network=image
            ),
            _text=once(
                lambda: TextEncoder(
                    fingerprint=fingerprint("text", *form),
                    tokenise=lambda words: [padded(window) for window in windows(words)],
                    network=text(),
                    seconds_for_each_token=_SECONDS_FOR_EACH_TOKEN,
                )
            ),
        )


def _lazy(load: Callable[[], Callable[[_In], _Out]]) -> Callable[[_In], _Out]:
    loaded = once(load)
    return lambda given: loaded()(given)


def as_pretrained(name: str) -> str:
    """The name under which to train on an encoder: with the activation that its weights need.

    open_clip also takes `ViT-B-32/openai`, and runs it with GELU where it learnt with QuickGELU.
    `Clip.load` takes a name as it stands, since a bundle's heads have learnt those vectors.
    """
    architecture, _, pretrained = name.partition("/")
    if architecture.endswith("-quickgelu"):
        return name
    import open_clip

    if open_clip.get_pretrained_cfg(architecture, pretrained).get("quick_gelu"):
        return f"{architecture}-quickgelu/{pretrained}"
    return name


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
