"""What is kept of an image to know its copies by, and the one rule that compares two images."""

from itertools import chain
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from memetag.models.assessment import Assessment, Embedding
from memetag.models.bank.embedding import similarity
from memetag.models.bank.entry import MAX_DISTANCE, Hex256, matchable
from memetag.models.bank.text import agreement, caption, joined

Likeness = Literal["copy", "near", "different"]

PIECES = 16  # the keys of a hash, and of a caption
# Mirroring a picture changes the sign of its odd frequencies across, which are these bits.
_MIRROR = int("55" * 32, 16)
_RELATED_HASH = 80  # bits, as after a crop or a turn. Unrelated pictures are 100 to 150 apart.
_SAME_PICTURE = 0.76  # the embeddings' cosine, where the words are the same too
_SAME_PICTURE_UNDER_LONG_WORDS = 0.73  # CLIP makes less of these than of a few large ones
_SAME_PICTURE_IF_RELATED = 0.5
_SAME_PICTURE_ALONE = 0.88  # where the words are too few to say much
_DISTINCTIVE = 20  # bytes of distinct words: "happy birthday" is on many pictures
_LONG = 65  # such bytes

_SHINGLE = 7  # letters
_POWERS = np.array([pow(0x01000193, n, 2**32) for n in range(_SHINGLE)], np.uint32)
_MULTIPLIERS = np.array([pow(0x9E3779B1, n + 1, 2**32) for n in range(2 * PIECES)], np.uint32)


class Signature(BaseModel, frozen=True):
    pdq: Hex256 | None = None  # only if its quality is enough to match
    words: str | None = Field(default=None, repr=False)  # None is unknown, and "" is no words
    typed: bool = False  # the words are an overlay_text, so OCR has not misread them
    embedding: Embedding | None = Field(default=None, repr=False)

    @classmethod
    def of(cls, seen: Assessment, *, typed: bool = False) -> Self:
        return cls(pdq=matchable(seen.pdq), words=seen.text, typed=typed, embedding=seen.embedding)


def compare(judged: Signature, posted: Signature, *, leeway: float = 0) -> Likeness:
    """A decision on `judged` holds for a `copy`. For a `near` post, a person must look.

    `leeway` lowers the cosine that a copy's embedding needs.
    """
    if not all(each.pdq or each.embedding for each in (judged, posted)):
        return "different"  # nothing is known of a picture, or there is none
    words = agreement(judged.words or "", posted.words or "")
    if words == "different" or (judged.typed and posted.typed and words != "same"):
        return "different"
    apart = distance(judged, posted)
    same_hash = apart is not None and apart <= MAX_DISTANCE
    if words == "illegible":  # slang on the same template, unless a mirror explains it
        is_mirrored = judged.pdq and posted.pdq and _apart(judged.pdq, posted.pdq) > MAX_DISTANCE
        return "near" if same_hash and is_mirrored else "different"
    letters = len("".join({*chain(*caption(judged.words or ""))}).encode())
    distinctive = words != "partial" and letters >= _DISTINCTIVE
    alike = similarity(judged.embedding, posted.embedding)
    if not distinctive:
        enough = _SAME_PICTURE_ALONE
    elif apart is not None and apart <= _RELATED_HASH:
        enough = _SAME_PICTURE_IF_RELATED
    else:
        enough = _SAME_PICTURE if letters < _LONG else _SAME_PICTURE_UNDER_LONG_WORDS
    if same_hash or alike >= enough - leeway:
        return "copy" if words == "same" else "near"
    return "near" if distinctive or (words != "partial" and alike >= _SAME_PICTURE) else "different"


def distance(a: Signature, b: Signature) -> int | None:
    """Between their hashes, with one picture mirrored if that is nearer."""
    if not (a.pdq and b.pdq):
        return None
    return min(_apart(a.pdq, b.pdq), _apart(a.pdq, mirrored(b.pdq)))


def mirrored(pdq: str) -> str:
    return f"{int(pdq, 16) ^ _MIRROR:064x}"


def word_keys(signature: Signature) -> list[str]:
    """Images with the same words very likely share one. So do some with a phrase in common."""
    return [f"w{n:x}{key:08x}" for n, key in enumerate(min_hashes(signature.words)[:PIECES])]


def hash_keys(signature: Signature) -> list[str]:
    """For copies without legible words. Other captions on one template often share them too."""
    pdq = signature.pdq
    return [f"h{n:x}{pdq[4 * n : 4 * n + 4]}" for n in range(PIECES)] if pdq else []


def min_hashes(words: str | None) -> NDArray[np.uint32]:
    """MinHash (Broder, 1997). Two texts agree on each as often as they share runs of letters."""
    if not (text := joined(caption(words or ""))):
        return np.empty(0, np.uint32)
    points = np.frombuffer(text.ljust(_SHINGLE).encode("utf-32-le"), np.uint32)
    shingles = np.correlate(points, _POWERS)
    shingles ^= shingles >> 15
    least: NDArray[np.uint32] = (shingles[:, None] * _MULTIPLIERS).min(axis=0)
    return least


def _apart(first: str, second: str) -> int:
    return (int(first, 16) ^ int(second, 16)).bit_count()
