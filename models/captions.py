"""What a poster typed, and the sentences that run between it and a picture's words."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from memetag.models.post import MAX_TEXT_CHARS, is_too_long, visible

_HALF = 200  # the most characters that a spanning sentence takes from each side
_END = re.compile(r"(?<=[^.][.!?؟।])\s+|(?<=[。！？])(?=.)")  # noqa: RUF001
# A question or an ellipsis is left open for the other side to finish.
_FINISHED = re.compile(r"([^.]\.|[!।。！])$")  # noqa: RUF001


@dataclass(frozen=True, kw_only=True)
class Caption:
    """Words for the text detectors: a caption, or a sentence that it shares with a picture."""

    text: str = field(repr=False)
    cut: bool = False  # the caption was longer
    picture: str | None = None  # the sha256 of the picture that has some of the words

    @classmethod
    def of(cls, typed: str | None) -> Self | None:
        """None for a blank one."""
        if not (whole := visible(typed)):
            return None
        text = whole[:MAX_TEXT_CHARS]
        while is_too_long(text):
            text = text[: len(text) * 7 // 8]
        return cls(text=text, cut=text != whole)

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()

    @cached_property
    def key(self) -> str:
        """It starts with the picture's hash, so that forgetting a picture forgets its words."""
        return f"{self.picture or ''}-caption-{self.sha256}{'-cut' * self.cut}"

    def sha256_beside(self, pictures: Iterable[str | None]) -> str:
        """What a moderator decides on: these words with these pictures, and neither by itself."""
        names = [self.sha256, *(picture or "" for picture in pictures)]
        return hashlib.sha256("\n".join(names).encode()).hexdigest()

    def spans(self, picture: str, words: str) -> list["Caption"]:
        """The sentences that this begins and the picture's words end, and the other way round."""
        texts = (_joined(self.text, words), _joined(words, self.text))
        return [Caption(text=text, picture=picture) for text in dict.fromkeys(texts) if text]


def _joined(first: str, second: str) -> str | None:
    """The last sentence of `first`, if it is unfinished, continued by the first of `second`."""
    start = _END.split(" ".join(first[-_HALF:].split()))[-1]
    end = _END.split(" ".join(second[:_HALF].split()))[0]
    halves = [half.strip(".… ") for half in (start, end)]
    if _FINISHED.search(start) or not all(any(map(str.isalpha, half)) for half in halves):
        return None
    return " ".join(halves)
