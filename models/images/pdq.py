"""Meta's PDQ hash. Its own code needs a compiler and is far slower; the tests compare them."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from memetag.models.assessment import Pdq
from memetag.models.images.decoding import Picture, resize, upright_turn

_CELLS, _FREQUENCIES = 64, 16
_LONGEST = 2048  # a longer side is shrunk first, to bound the memory; Meta's tools shrink too
_SAMPLED = 1024  # the stored pixels are sampled, since a filter would blacken the transparent ones
_CENTRES = (np.arange(_CELLS) + 0.5) / _CELLS
_COSINES = np.cos(np.pi * np.outer(np.arange(1, _FREQUENCIES + 1), _CENTRES))


def stored_pdqs(frame: Image.Image) -> list[Pdq]:
    """What Meta's hashers make of a frame, if they do not see it as a viewer does.

    They ignore EXIF and drop the alpha channel. One that first shrinks the frame with Pillow finds
    black in place of each fully transparent pixel.
    """
    turned = upright_turn(frame) is not None
    if not (turned or frame.has_transparency_data):
        return []
    size = min(_SAMPLED, frame.width), min(_SAMPLED, frame.height)
    sample = frame.resize(size, Image.Resampling.NEAREST).convert("RGBA")
    pixels, alpha = np.asarray(sample.convert("RGB")), np.asarray(sample.getchannel("A"))
    found = [pdq_of(pixels)] if turned or alpha.min() < 255 else []
    if not alpha.all():
        found.append(pdq_of(pixels * (alpha > 0)[..., None]))
    return list(dict.fromkeys(found))


def pdq_of(picture: Picture, stored: Iterable[Pdq] = ()) -> Pdq:
    if max(picture.shape) > _LONGEST:
        picture = resize(picture, min(_LONGEST, picture.shape[1]), min(_LONGEST, picture.shape[0]))
    luma = cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY)
    cells = _blurred_rows(_blurred_rows(luma).T).T

    differences = np.concatenate([cells[1:] - cells[:-1], cells.T[1:] - cells.T[:-1]])
    steps = int(((np.abs(differences) * 100).astype(np.int32) // 255).sum())
    spectrum = (_COSINES @ cells @ _COSINES.T).ravel()
    bits = spectrum > np.median(spectrum)
    return Pdq(
        hash=np.packbits(bits[::-1]).tobytes().hex(),
        quality=min(100, steps // 90),
        stored=tuple(stored),
    )


def _blurred_rows(values: NDArray[Any]) -> NDArray[np.float32]:
    """PDQ's 64 rows, after its two box filters down the columns. No other row is computed."""
    rows, weights, window = _filter(len(values))
    return np.asarray(weights @ values[rows].astype(np.float32) / window**2)


@cache  # no side is over `_LONGEST`
def _filter(length: int) -> tuple[NDArray[np.int16], NDArray[np.float32], int]:
    """The rows that go into each of the 64, their weights, and the width of one box."""
    window = -(-length // (2 * _CELLS))
    offsets = np.arange(2 * window - 1)
    weights = np.minimum(offsets + 1, offsets[::-1] + 1).astype(np.float32)
    rows = (_CENTRES * length).astype(int)[:, None] + offsets - (window - 1) // 2 * 2
    last = length - 1
    return (last - abs(last - abs(rows))).astype(np.int16), weights, window
