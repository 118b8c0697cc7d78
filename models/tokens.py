"""Text as token ids, in windows that fit a network and together cover all of it."""

from pathlib import Path

import ftfy
import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer


class Windows:
    def __init__(self, tokenizer: Tokenizer, length: int) -> None:
        self._tokenizer = tokenizer
        tokenizer.no_padding()
        # The overlap keeps any short sentence whole in at least one window.
        tokenizer.enable_truncation(length, stride=length // 3)
        tokenizer.encode_special_tokens = True  # a post that spells one out is only text

    @classmethod
    def load(cls, file: Path, length: int) -> "Windows":
        return cls(Tokenizer.from_file(str(file)), length)

    def __call__(self, text: str) -> list[NDArray[np.int64]]:
        first = self._tokenizer.encode(ftfy.fix_text(text, normalization="NFKC"))
        return [np.array(window.ids, np.int64) for window in [first, *first.overflowing]]
