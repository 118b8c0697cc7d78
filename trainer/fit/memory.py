"""A detector's memory: where its training rows lay, without the rows themselves.

Users do not have the data that a bundle was trained on. The memory tells a refresh how much any
correction would move the scores of that data, so it can choose one that moves them little.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike, NDArray

_Matrix = NDArray[np.float64]

_CLASS_MEANS = 10  # how much more firmly each class's mean score is held than any one row's
_UNSEEN = 0.5  # the cost of a direction in which no row varied, as a share of the average one


@dataclass(frozen=True, kw_only=True)
class Memory:
    mean: _Matrix  # (width,)
    spread: _Matrix  # (width,)
    moments: _Matrix  # (width + 1, width + 1), of the standardised rows with a 1 appended

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(**{k: v.astype(np.float64) for k, v in safetensors.numpy.load(data).items()})

    def to_bytes(self) -> bytes:
        tensors = {"mean": self.mean, "spread": self.spread}
        stored = {name: value.astype(np.float32) for name, value in tensors.items()}
        return safetensors.numpy.save({**stored, "moments": self.moments.astype(np.float16)})

    def standardised(self, summaries: ArrayLike) -> _Matrix:
        rows = (np.asarray(summaries, np.float64) - self.mean) / self.spread
        return np.pad(rows, ((0, 0), (0, 1)), constant_values=1)

    def whitening(self) -> _Matrix:
        """With weights `whitening() @ u`, the mean squared change of the old scores is `u @ u`."""
        values, vectors = np.linalg.eigh(self.moments)
        return np.asarray(vectors / np.sqrt(values.clip(0) + _UNSEEN))

    def including(self, summaries: ArrayLike, weight: float) -> Self:
        rows = self.standardised(summaries)
        return replace(self, moments=self.moments + weight * rows.T @ rows)


def memory_of(summaries: ArrayLike, labels: Sequence[bool], least_spread: float = 0) -> Memory:
    """The classes weigh the same, since harm is rare and its recall must not be traded away."""
    rows = np.asarray(summaries, np.float64)
    spread = rows.std(axis=0).clip(least_spread)
    memory = Memory(
        mean=rows.mean(axis=0),
        spread=np.maximum(spread, 0.1 * spread.mean() + 1e-6),
        moments=np.zeros((rows.shape[1] + 1,) * 2),
    )
    for label in set(labels):
        members = rows[np.equal(labels, label)]
        memory = memory.including(members, 0.5 / len(members))
        memory = memory.including(members.mean(axis=0, keepdims=True), _CLASS_MEANS)
    return memory
