"""Splits that keep near-copies on one side, and the leaks in splits that were given."""

import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.model_selection import GroupKFold

from memetag.models.encoders.encoder import PictureEncoder
from memetag.trainer.data.examples import Example, Split
from memetag.trainer.data.samples import Sample

# Cosines of CLIP's vectors, and of the words' runs of four letters.
# Another caption on the same template is another meme.
_SAME_PICTURE, _SAME_WORDS = 0.85, 0.7
_ROWS_AT_ONCE = 1024


def near_copies(samples: Sequence[Sample], encoder: PictureEncoder) -> list[int]:
    """A group number for each: equal for images that are, by some chain, near-copies."""
    groups = DisjointSet(range(len(samples)))
    image = np.stack([s.frame.vectors[encoder.fingerprint][0] for s in samples], dtype=np.float32)
    runs = HashingVectorizer(analyzer="char", ngram_range=(4, 4), binary=True, alternate_sign=False)
    text = runs.transform("".join(sample.frame.text.split()).center(4) for sample in samples)
    for start in range(0, len(image), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        same_words = (text[rows] @ text.T).toarray() >= _SAME_WORDS
        close = (image[rows] @ image.T >= _SAME_PICTURE) & same_words
        for row, other in np.argwhere(close).tolist():
            groups.merge(start + row, other)
    first: dict[str, int] = {}
    for i, sample in enumerate(samples):  # one file, with several overlay texts
        groups.merge(i, first.setdefault(sample.sha256, i))
    return [groups[i] for i in range(len(samples))]


def folds_of(samples: Sequence[Sample], encoder: PictureEncoder, count: int) -> list[int]:
    """A fold number for each, which near-copies share."""
    groups = near_copies(samples, encoder)
    folds = np.zeros(len(samples), int)
    if (count := min(count, len(set(groups)))) > 1:
        for fold, (_, rows) in enumerate(GroupKFold(count).split(folds, groups=groups)):
            folds[rows] = fold
    return folds.tolist()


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
