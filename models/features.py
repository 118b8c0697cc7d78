"""Features: the costly part of judging a post, in a form that can be stored.

Redis and the trainer's store both key them by the content and by the OCR's fingerprint. They hold
the vectors of any number of encoders, so a new encoder adds to them and reads nothing again.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from memetag.models.assessment import Pdq

# (rows, width): one row for a picture, and one for each piece of a text.
# They are half precision from the start, so storing them changes no score.
Vectors = NDArray[np.float16]

# The index of one more frame, which an animation has if its words change. It holds all of
# those words in the order shown, and the picture of the first frame with words.
SEQUENCE = -1
_SHORT_LINE = 2  # words. A longer line that comes back is a loop, and not part of a new sentence.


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
        """All of the words, in the order that they are shown."""
        texts = {frame.index: frame.text for frame in self.frames}
        return texts.get(SEQUENCE) or in_order_shown(list(texts.values()))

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


def in_order_shown(texts: Sequence[str]) -> str:
    """The first frame's text, continued by the lines that each later frame adds.

    Blocks that end every frame, such as a watermark, come last.
    """
    frames = [text.split("\n\n") for text in texts if text]
    footer: list[str] = []
    while frames and all(blocks and blocks[-1] == frames[0][-1] for blocks in frames):
        footer.insert(0, frames[0][-1])
        for blocks in frames:
            blocks.pop()
    shown, latest = "", ""
    earlier: set[str] = set()
    recent: list[list[str]] = []  # two frames, as a transparent one is seen on white and on black
    for blocks in frames:
        known = earlier.union(*recent)
        kept = ([line for line in block.split("\n") if line not in known] for block in blocks)
        if new := "\n\n".join("\n".join(lines) for lines in kept if lines):
            shown += _continuation(latest, new) if shown else new
            latest = new.rpartition("\n")[2]
        recent = [*recent[-1:], "\n".join(blocks).split("\n")]
        earlier.update(line for line in recent[-1] if len(line.split()) > _SHORT_LINE)
    return "\n\n".join(filter(None, [shown, *footer]))


def _continuation(line: str, following: str) -> str:
    """What `following` adds to a line that is being typed or is scrolling, or else a new line."""
    added = following.removeprefix(line)
    if added != following and (" " in line or len(added) == 1 or added.startswith(" ")):
        return added
    words = line.split(" ")
    for start in range(max(1, len(words) - 20), len(words) - 1):
        if following.startswith(end := " ".join(words[start:])):
            return following[len(end) :]
    return "\n" + following


class _Header(BaseModel):
    frames: list[tuple[int, str, dict[str, tuple[int, ...]]]]
    unexamined: tuple[str, ...]
    pdq: Pdq | None
