"""Which keywords may be shown as tags, and when."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from memetag.models.detectors.tags import TagRule, words_of
from memetag.models.tables import text_lines

# Things, acts, formats and topics. Any other keyword may be a name, or say who someone is.
_PLAIN = Path(__file__).with_name("plain_tags.txt")
_LIKELY = 0.4  # of the memes that get a tag, the share that has it among just ten keywords
_FEWEST_RIGHT = 4
_SAME_MEANING = 0.6  # the cosine between two tags' centred vectors


def tag_rules(
    tags: Sequence[str],
    vectors: NDArray[np.float32],
    nearness: NDArray[np.float32],
    keywords: Sequence[Sequence[str]],
    texts: Sequence[str],
) -> list[TagRule]:
    """From memes that the network had not seen, a row of `nearness` each. Common tags are first."""
    plain = set(map(str.strip, text_lines(_PLAIN)))
    words = [words_of(text) for text in texts]
    first_synonym = (vectors @ vectors.T >= _SAME_MEANING).argmax(axis=1).tolist()
    rules = []
    for tag, near, synonyms in zip(tags, nearness.T, first_synonym, strict=True):
        right, phrase = np.array([tag in row for row in keywords]), words_of(tag)
        said = np.array([phrase in each for each in words])
        unsaid = _floor(near[~said], right[~said]) if tag in plain else None
        floors = [f for f in (unsaid, _floor(near[said], right[said])) if f is not None]
        rules.append(TagRule(unsaid=unsaid, said=min(floors, default=None), synonyms=synonyms))
    return rules


def _floor(nearness: NDArray[np.float32], right: NDArray[np.bool_]) -> float | None:
    """The lowest nearness above which the tag is likely."""
    order = np.argsort(-nearness)
    hits = right[order].cumsum()
    likely = (
        right[order] & (hits >= _FEWEST_RIGHT) & (hits >= _LIKELY * np.arange(1, len(hits) + 1))
    )
    return round(float(nearness[order][likely][-1]), 3) if likely.any() else None
