"""A tokenizer's vocabulary in a form that loads fast.

For 250,000 pieces, `tokenizers` builds a trie that takes most of a second and 200 MB. So for a
unigram model it keeps every other step, and only the search for a word's pieces is done here.
"""

import json
import math
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Encoding, PreTokenizedString, Token, Tokenizer

from memetag.models.runtime.device import Runtime, fingerprint

_TOKENIZER, _PIECES, _SCORES = "tokenizer.json", "pieces.json", "scores.npy"
_UNKNOWN_PENALTY = 10  # SentencePiece's: an unknown letter is this far below the rarest piece
_WORDS_REMEMBERED, _LONGEST_REMEMBERED = 2**13, 24


class Unigram:
    """The likeliest pieces of each word, exactly as `tokenizers` finds them."""

    def __init__(self, pieces: Sequence[str], scores: Sequence[float], unknown: int) -> None:
        self._ids = dict(zip(pieces, range(len(pieces)), strict=True))
        self._scores = scores
        self._unknown, self._unknown_score = unknown, min(scores) - _UNKNOWN_PENALTY
        self._longest = max(map(len, pieces))
        self._remembered = lru_cache(_WORDS_REMEMBERED)(self._tokens)

    def encode(self, tokenizer: Tokenizer, text: str) -> Encoding:
        """As `tokenizer.encode`, with these pieces in place of its model."""
        words = PreTokenizedString(text)
        words.normalize(tokenizer.normalizer.normalize)
        tokenizer.pre_tokenizer.pre_tokenize(words)
        words.tokenize(
            lambda w: (self._remembered if len(w) <= _LONGEST_REMEMBERED else self._tokens)(w)
        )
        return tokenizer.post_process(words.to_encoding())

    def _tokens(self, word: str) -> list[Token]:
        tokens, start = [], 0
        for piece in self._pieces(word):
            end = start + len(piece.encode())
            tokens.append(Token(self._ids.get(piece, self._unknown), piece, (start, end)))
            start = end
        return tokens

    def _pieces(self, word: str) -> list[str]:
        # For each prefix: its score, and where its last piece starts, and that piece's id.
        best = [(0.0, 0, 0)] + [(-math.inf, 0, 0)] * len(word)
        for start in range(len(word)):
            so_far = best[start][0]
            if word[start] not in self._ids and so_far + self._unknown_score > best[start + 1][0]:
                best[start + 1] = so_far + self._unknown_score, start, self._unknown
            for end in range(start + 1, min(len(word), start + self._longest) + 1):
                found = self._ids.get(word[start:end])
                if found is not None and (score := so_far + self._scores[found]) > best[end][0]:
                    best[end] = score, start, found
        ends, end, following = [], len(word), None
        while end:
            _, start, found = best[end]
            if not found == following == self._unknown:  # a run of unknown letters is one piece
                ends.append(end)
            end, following = start, found
        ends.reverse()
        return [word[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def load_tokenizer(file: Path, sha256: str, runtime: Runtime) -> tuple[Tokenizer, Unigram | None]:
    """With a `Unigram`, the tokenizer encodes only through it."""
    folder = runtime.converted(f"vocabulary-{fingerprint(sha256)}", partial(_take_apart, file))
    tokenizer = Tokenizer.from_file(str(folder / _TOKENIZER))
    if not (folder / _PIECES).exists():
        return tokenizer, None
    unknown, *pieces = json.loads((folder / _PIECES).read_bytes())
    return tokenizer, Unigram(pieces, np.load(folder / _SCORES).data, unknown)


def _take_apart(file: Path, folder: Path) -> None:
    whole = json.loads(Tokenizer.from_file(str(file)).to_str())
    if _is_plain_unigram(whole):
        model = whole["model"]
        pieces, scores = zip(*model["vocab"], strict=True)
        listed = json.dumps([model["unk_id"], *pieces], ensure_ascii=False)
        (folder / _PIECES).write_text(listed, encoding="utf-8")
        np.save(folder / _SCORES, np.array(scores, np.float64))
        whole |= {"model": {"type": "BPE", "vocab": {}, "merges": []}, "added_tokens": []}
    (folder / _TOKENIZER).write_text(json.dumps(whole), encoding="utf-8")


def _is_plain_unigram(whole: dict[str, Any]) -> bool:
    """Whether `Unigram.encode` has all of its steps. Special tokens in a post are only text."""
    model = whole["model"]
    return (
        model["type"] == "Unigram"
        and model["unk_id"] is not None
        and not model["byte_fallback"]
        and all(whole[step] for step in ("normalizer", "pre_tokenizer"))
        and all(token["special"] for token in whole["added_tokens"])
    )
