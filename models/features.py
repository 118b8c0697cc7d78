"""Features: the costly part of judging a post, in a form that can be stored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from memetag.models.assessment import Pdq

Vectors = NDArray[np.float16]


@dataclass(frozen=True, kw_only=True)
class Embedding:
    """Unit vectors. They are half precision from the start, so storing them changes no score."""

    image: Vectors  # (width,)
    text: Vectors  # (windows, width): a long text is cut into windows that fit the encoder


@dataclass(frozen=True, kw_only=True)
class Frame:
    """One picture that a viewer may see in a post, and the words in it."""

    index: int
    text: str = field(repr=False)
    embeddings: Mapping[str, Embedding]  # by the encoder's fingerprint


@dataclass(frozen=True, kw_only=True)
class Features:
    frames: tuple[Frame, ...]  # only those that have text
    unexamined: tuple[str, ...] = ()
    pdq: Pdq | None = None

    @property
    def text(self) -> str:
        """The first frame's lines, and then those that each later frame adds."""
        lines: list[str] = []
        for frame in self.frames:
            earlier = set(lines)
            lines += [line for line in frame.text.split("\n") if line not in earlier]
        return "\n".join(lines)

    def to_bytes(self) -> bytes:
        """One line of JSON, then the vectors as little-endian float16."""
        header = _Header(
            frames=[
                (f.index, f.text, {name: e.text.shape for name, e in f.embeddings.items()})
                for f in self.frames
            ],
            unexamined=self.unexamined,
            pdq=self.pdq,
        )
        vectors = (
            np.vstack([e.image, e.text]).astype("<f2").tobytes()
            for frame in self.frames
            for e in frame.embeddings.values()
        )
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
            embeddings = {}
            for name, (windows, width) in shapes.items():
                block, rest = np.split(rest, [(windows + 1) * width])
                rows = block.reshape(windows + 1, width)
                embeddings[name] = Embedding(image=rows[0], text=rows[1:])
            frames.append(Frame(index=index, text=text, embeddings=embeddings))
        if rest.size:
            raise ValueError("stored features have bytes left over")
        return cls(frames=tuple(frames), unexamined=header.unexamined, pdq=header.pdq)


class _Header(BaseModel):
    frames: list[tuple[int, str, dict[str, tuple[int, ...]]]]
    unexamined: tuple[str, ...]
    pdq: Pdq | None = None
