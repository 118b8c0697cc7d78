"""The passages of a text that the text model judges: windows over all of it, and its sentences."""

import re
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from memetag.models.encoders.spelling import plain
from memetag.models.encoders.tokens import in_windows
from memetag.models.encoders.vocabulary import Unigram

_SHORT_TEXT = 24  # tokens: up to here, the rest of a text cannot drown one of its sentences
_SHORTEST_SENTENCE = 4  # tokens, with the two that open and close it
# A blank line parts the blocks of a picture's words. Initials and "Mr." end no sentence.
_SENTENCE_END = re.compile(
    r"\n\s*\n|(?<=[。！？])|(?<=[!?…؟।])\s+|(?<=\w\w\.)(?<!\b[MmDd][RrSs]\.)\s+|(?<=\.\.)\s+"  # noqa: RUF001
)


@dataclass(frozen=True)
class Passage:
    text: str  # for a moderator to read
    ids: NDArray[np.int64]


class Passages:
    def __init__(self, tokenizer: Tokenizer, window: int, unigram: Unigram | None = None) -> None:
        in_windows(tokenizer, window)
        self._encode = partial(unigram.encode, tokenizer) if unigram else tokenizer.encode

    @lru_cache(maxsize=256)  # noqa: B019 (the encoders ask, and then the evidence does)
    def windows(self, text: str) -> list[Passage]:
        """A text that fits one window is quoted as written, and a longer one as it is judged."""
        spelled = plain(text)
        first = self._encode(spelled)
        if not first.overflowing:
            return [Passage(" ".join(text.split()), np.array(first.ids, np.int64))]
        return [
            Passage(spelled[w.offsets[1][0] : w.offsets[-2][1]].strip(), np.array(w.ids, np.int64))
            for w in [first, *first.overflowing]
        ]

    def sentences(self, text: str) -> list[Passage]:
        """None for a short text or a single sentence, which the windows show as well."""
        sentences = dict.fromkeys(filter(None, map(str.strip, _SENTENCE_END.split(text))))
        if len(sentences) < 2:
            return []
        found = [passage for sentence in sentences for passage in self.windows(sentence)]
        if sum(len(passage.ids) - 2 for passage in found) <= _SHORT_TEXT:
            return []
        return [passage for passage in found if len(passage.ids) >= _SHORTEST_SENTENCE]
