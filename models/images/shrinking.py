"""A small copy of an image, made from its pixels alone, so that it has no metadata."""

import io
import math
from contextlib import closing
from itertools import islice

from PIL import Image

from memetag.models.budget import Budget
from memetag.models.images.decoding import pictures

_SECONDS = 2.0  # for decoding the frames after the first
_CANDIDATES_FOR_A_FRAME = 6


def small_jpeg(image: bytes, side: int, frames: int = 1) -> bytes:
    """It fits a square of this side, with up to so many frames in a grid. Raises BadPost."""
    found = []
    with closing(pictures(image, budget=Budget(seconds=_SECONDS))) as decoded:
        for picture in islice(decoded, 1 + (frames - 1) * _CANDIDATES_FOR_A_FRAME):
            found.append(Image.fromarray(picture))
            found[-1].thumbnail((side, side))
    count = min(frames, len(found))
    chosen = [found[n * (len(found) - 1) // max(1, count - 1)] for n in range(count)]
    columns = math.ceil(math.sqrt(count))
    width, height = (max(sides) for sides in zip(*(each.size for each in chosen), strict=True))
    grid = Image.new("RGB", (columns * width, math.ceil(count / columns) * height), "grey")
    for n, frame in enumerate(chosen):
        grid.paste(frame, (n % columns * width, n // columns * height))
    grid.thumbnail((side, side))
    buffer = io.BytesIO()
    grid.save(buffer, "JPEG", quality=80)
    return buffer.getvalue()
