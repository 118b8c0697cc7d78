"""A ridge regression beside MemeTAG's network.

With only a few hundred harmful memes, the network ranks the doubtful ones erratically and a heavily
penalised line ranks them steadily. The line is served as the detector's first correction.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import Ridge

from memetag.models.detectors.paired import Pair

_PENALTY = 12.0  # with the picture's vectors and the words' each scaled to a variance of 1

Correction = dict[str, NDArray[np.float32]]  # a `weight` of (scores, width), and a `bias`


def fit_line(
    pairs: Sequence[Pair], votes: NDArray[np.float32], weights: NDArray[np.float32], spread: float
) -> Correction:
    """On the rows whose vote is not NaN. Its margins get this standard deviation."""
    rows = np.stack([pair.summary for pair in pairs])
    halves = np.split(rows.var(axis=0), [len(pairs[0].image)])
    scale = np.concatenate([np.full(len(half), np.sqrt(half.sum()) or 1) for half in halves])
    known = ~np.isnan(votes)
    ridge = Ridge(_PENALTY).fit(rows[known] / scale, votes[known], weights[known])
    weight = ridge.coef_ / scale
    weight = (weight * spread / ((rows @ weight).std() or 1))[None].astype(np.float32)
    return {"weight": weight, "bias": -weight @ rows.mean(axis=0)}


def shifts(correction: Correction, pairs: Sequence[Pair]) -> NDArray[np.float32]:
    rows = np.stack([pair.summary for pair in pairs])
    return np.asarray(rows @ correction["weight"][0] + correction["bias"], np.float32)
