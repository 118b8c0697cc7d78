from collections import Counter

import numpy as np

from memetag.models.encoders.encoder import PictureEncoder
from memetag.models.features import Features, Frame
from memetag.trainer.data.examples import Example
from memetag.trainer.data.samples import Sample
from memetag.trainer.data.splits import folds_of, leaks, near_copies, with_splits


def example(split=None, harmful=False):
    return Example(source="s", where="", split=split, harmful=harmful)


def sample(picture, text):
    frame = Frame(index=0, text=text, vectors={"picture": picture[None]})
    return Sample(example=example(), sha256=f"{picture}{text}", features=Features(frames=(frame,)))


def test_near_copies_share_both_picture_and_words_and_then_a_fold():
    encoder = PictureEncoder(fingerprint="picture", side=1, network=None)
    words, misread = "when the tests pass on the first try", "WHEN THE TESTS\nPASSON THE FIRST TRV"
    a, b = np.eye(2)
    close = np.array([0.99, 0.14])
    samples = [sample(a, words), sample(close, misread), sample(a, "me"), sample(b, words)]
    for groups in (near_copies(samples, encoder), folds_of(samples, encoder, 4)):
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
