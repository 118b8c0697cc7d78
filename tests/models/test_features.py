import numpy as np
import pytest

from memetag.models.features import Features, Frame


def vectors(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float16)


FEATURES = Features(
    frames=(
        Frame(
            index=3,
            text="two\nlines é",
            vectors={"a": vectors(1, 512), "b": vectors(2, 512), "c": vectors(1, 8)},
        ),
    ),
    unexamined=("lines",),
)


def test_round_trip_is_exact_and_compact():
    data = FEATURES.to_bytes()
    again = Features.from_bytes(data)
    assert (again.text, again.unexamined, again.frames[0].index) == (FEATURES.text, ("lines",), 3)
    np.testing.assert_equal(again.frames[0].vectors, FEATURES.frames[0].vectors)
    assert len(data) < 2 * (3 * 512 + 8) + 120


def test_no_text_is_a_value_too():
    assert Features.from_bytes(Features(frames=()).to_bytes()) == Features(frames=())


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: b"garbage",
        lambda data: data[:-2],
        lambda data: data[:-1],
        lambda data: data + b"\0\0",
        lambda data: data[:-2] + np.float16("nan").tobytes(),
    ],
)
def test_damage_is_a_value_error(damage):
    with pytest.raises(ValueError):
        Features.from_bytes(damage(FEATURES.to_bytes()))
