"""Reposts share their parts' objects, so what follows from a part is worked out once."""

from collections.abc import Callable
from typing import TypeVar
from weakref import WeakKeyDictionary

_Given = TypeVar("_Given")
_Result = TypeVar("_Result")


def remembered(work: Callable[[_Given], _Result]) -> Callable[[_Given], _Result]:
    """Like `functools.cache`, but a result is kept only for as long as its argument is."""
    results: WeakKeyDictionary[_Given, _Result] = WeakKeyDictionary()

    def recall(given: _Given) -> _Result:
        if (result := results.get(given)) is None:
            result = results[given] = work(given)
        return result

    return recall
