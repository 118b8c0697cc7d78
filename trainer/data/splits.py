"""Splits that keep near-copies on one side, and the leaks in splits that were given."""

import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from memetag.models.detectors.gate import gate_inputs
from memetag.models.detectors.paired import Pair
from memetag.trainer.data.examples import Example, Split

# Cosines of CLIP's vectors. Another caption on the same template is another meme.
_SAME_PICTURE, _SAME_WORDS = 0.90, 0.90
_ROWS_AT_ONCE = 1024


def near_copies(pairs: Sequence[Pair]) -> list[int]:
    """A group number for each: equal for images that are, by some chain, near-copies."""
    groups = DisjointSet(range(len(pairs)))
    image, text = (x.numpy() for x in gate_inputs(pairs))
    for start in range(0, len(image), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        close = (image[rows] @ image.T >= _SAME_PICTURE) & (text[rows] @ text.T >= _SAME_WORDS)
        for row, other in np.argwhere(close).tolist():
            groups.merge(start + row, other)
    return [groups[i] for i in range(len(pairs))]


def with_splits(
    examples: Sequence[Example], groups: Sequence[Hashable], seed: int
) -> list[Example]:
    """Give a split to the rows without one: 15% val and the rest train, by source and label.

    A source that has training rows and no validation rows gives up some of the former.
    """
    validated = {e.source for e in examples if e.split == "val"}
    free = [e.split is None or (e.split == "train" and e.source not in validated) for e in examples]
    side: dict[Hashable, Split] = {}
    strata: dict[Hashable, Counter[Hashable]] = defaultdict(Counter)
    for example, group, is_free in zip(examples, groups, free, strict=True):
        if is_free:
            strata[example.source, example.harmful, example.meme][group] += 1
        elif example.split:
            side.setdefault(group, example.split)
    rng = random.Random(seed)
    for sizes in strata.values():
        wanted = round(0.15 * sizes.total())
        for group in rng.sample(list(sizes), len(sizes)):
            if side.setdefault(group, "val" if sizes[group] <= wanted else "train") == "val":
                wanted -= sizes[group]
    return [
        replace(example, split=side[group]) if is_free else example
        for example, group, is_free in zip(examples, groups, free, strict=True)
    ]


def leaks(examples: Sequence[Example], groups: Sequence[Hashable]) -> dict[int, Example]:
    """By position, each validation or test row that has a near-copy in training, and that copy."""
    pairs = list(zip(examples, groups, strict=True))
    trained = {group: example for example, group in pairs if example.split == "train"}
    return {
        i: trained[group]
        for i, (example, group) in enumerate(pairs)
        if example.split != "train" and group in trained
    }
