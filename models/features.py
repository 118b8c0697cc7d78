"""Features: the costly part of judging a post, in a form that can be stored.

Redis and the trainer's store both key them by the content and by the OCR's fingerprint. They hold
the vectors of any number of encoders, so a new encoder adds to them and reads nothing again.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from memetag.models.assessment import Pdq

# (rows, width): one row for a picture, and one for each piece of a text.
# They are half precision from the start, so storing them changes no score.
Vectors = NDArray[np.float16]


@dataclass(frozen=True, kw_only=True)
class Frame:
    """One picture that a viewer may see in a post, and the words in it, if any."""

    index: int
    text: str = field(repr=False)
    vectors: Mapping[str, Vectors] = field(default_factory=dict)  # by the encoder's fingerprint


@dataclass(frozen=True, kw_only=True)
class Features:
    frames: tuple[Frame, ...]
    unexamined: tuple[str, ...] = ()
    pdq: Pdq | None = None

    @property
    def with_words(self) -> list[Frame]:
        return [frame for frame in self.frames if frame.text]

    @property
    def text(self) -> str:
        """The first frame's blocks, and then the lines that each later frame adds."""
        blocks: list[str] = []
        earlier: set[str] = set()
        for frame in self.with_words:
            for block in frame.text.split("\n\n"):
                blocks.append("\n".join(x for x in block.split("\n") if x not in earlier))
            earlier.update(frame.text.split("\n"))
        return "\n\n".join(filter(None, blocks))

    def to_bytes(self) -> bytes:
        """One line of JSON, then the vectors as little-endian float16."""
        frames = [
            (f.index, f.text, {n: v.shape for n, v in f.vectors.items()}) for f in self.frames
        ]
        header = _Header(frames=frames, unexamined=self.unexamined, pdq=self.pdq)
        vectors = (v.astype("<f2").tobytes() for f in self.frames for v in f.vectors.values())
        return b"".join([header.model_dump_json().encode(), b"\n", *vectors])

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Raises ValueError for anything that `to_bytes` did not write."""
        line, _, body = data.partition(b"\n")
        header = _Header.model_validate_json(line)
        rest = np.frombuffer(body, "<f2")
        if not np.isfinite(rest).all():
            raise ValueError("stored features are not finite")
        frames = []
        for index, text, shapes in header.frames:
            vectors = {}
            for name, (rows, width) in shapes.items():
                block, rest = np.split(rest, [rows * width])
                vectors[name] = block.reshape(rows, width)
            frames.append(Frame(index=index, text=text, vectors=vectors))
        if rest.size:
            raise ValueError("stored features have bytes left over")
        return cls(frames=tuple(frames), unexamined=header.unexamined, pdq=header.pdq)


class _Header(BaseModel):
    frames: list[tuple[int, str, dict[str, tuple[int, ...]]]]
    unexamined: tuple[str, ...]
    pdq: Pdq | None
