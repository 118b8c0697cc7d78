from collections import Counter

import numpy as np

from memetag.models.detectors.paired import Pair
from memetag.trainer.data.examples import Example
from memetag.trainer.data.splits import leaks, near_copies, with_splits


def example(split=None, harmful=False):
    return Example(source="s", where="", split=split, harmful=harmful)


def test_near_copies_share_both_picture_and_words():
    a, b = np.eye(2)
    close = np.array([0.99, 0.14])
    pairs = [(a, a), (close, close), (a, b), (b, a)]
    groups = near_copies([Pair(image=image, text=text[None]) for image, text in pairs])
    assert groups[0] == groups[1]
    assert len(set(groups)) == 3


def test_made_splits_keep_groups_whole_and_both_classes_in_validation():
    groups = [i // 2 for i in range(200)]
    examples = with_splits([example(harmful=i < 40) for i in range(200)], groups, seed=1)
    assert not leaks(examples, groups)
    assert Counter(e.harmful for e in examples if e.split == "val") == {True: 6, False: 24}


def test_a_copy_of_a_test_image_stays_out_of_training():
    examples = with_splits([example("test"), example()], ["same", "same"], seed=0)
    assert [e.split for e in examples] == ["test", "test"]


def test_given_splits_are_kept_and_their_leaks_found():
    given = [example("train"), example("val"), example("test")]
    assert with_splits(given, "aba", seed=0) == given
    assert leaks(given, "aba") == {2: given[0]}


def test_validation_is_carved_from_training_when_there_is_none():
    examples = with_splits([example("train")] * 20 + [example("test")], range(21), seed=0)
    assert Counter(e.split for e in examples) == {"train": 17, "val": 3, "test": 1}
