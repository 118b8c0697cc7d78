"""Text as token ids, in windows that fit a network and together cover all of it."""

from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

import ftfy
import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from memetag.models.budget import Budget
from memetag.models.runtime.network import Array, Network

_OVERHEAD_TOKENS = 24  # a network's cost for each window, however short it is


def in_windows(tokenizer: Tokenizer, length: int) -> Tokenizer:
    tokenizer.no_padding()
    # The overlap keeps any short sentence whole in at least one window.
    tokenizer.enable_truncation(length, stride=length // 3)
    tokenizer.encode_special_tokens = True  # a post that spells one out is only text
    return tokenizer


class Windows:
    def __init__(self, tokenizer: Tokenizer, length: int) -> None:
        self._tokenizer = in_windows(tokenizer, length)

    @classmethod
    def load(cls, file: Path, length: int) -> "Windows":
        return cls(Tokenizer.from_file(str(file)), length)

    def __call__(self, text: str) -> list[NDArray[np.int64]]:
        first = self._tokenizer.encode(ftfy.fix_text(text, normalization="NFKC"))
        return [np.array(window.ids, np.int64) for window in [first, *first.overflowing]]


class OncePerWindow:
    """A text network for one post, whose frames repeat most of their words.

    A window that the post has had before is not run again. The outputs end, with `text` named as
    unexamined, at the first window that the budget does not cover, but never before the second.
    """

    def __init__(self, network: Network, budget: Budget, seconds_for_each_token: float) -> None:
        self._network = network
        self._budget = budget
        self._rate = seconds_for_each_token
        self._outputs: dict[bytes, Array] = {}

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        keys = [window.tobytes() for window in inputs]
        new: dict[bytes, Array] = {}
        for key, window in dict(zip(keys, inputs, strict=True)).items():
            if key in self._outputs:
                continue
            seconds = (_OVERHEAD_TOKENS + len(window)) * self._rate
            if key == keys[0]:
                self._budget.spend(seconds)
            elif not self._budget.afford(seconds, "text"):
                break
            new[key] = window
        self._outputs.update(zip(new, self._network(list(new.values())), strict=True))
        return [self._outputs[key] for key in takewhile(self._outputs.__contains__, keys)]
