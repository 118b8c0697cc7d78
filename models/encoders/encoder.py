"""An encoder turns a frame's picture or its words into vectors, which are stored with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from memetag.models.budget import Budget
from memetag.models.encoders.tokens import OncePerWindow
from memetag.models.features import Vectors
from memetag.models.images.decoding import Picture, resize
from memetag.models.runtime.network import Array, Network

# The costs are those of the default bundle. A larger encoder does as much work, in more time.
_SECONDS_FOR_EACH_PICTURE = 0.021
_SECONDS_FOR_EACH_LETTER = 5e-6  # to spell and tokenise it
_SECONDS_FOR_EACH_ROW = 1.2e-4  # in the detectors, which see it beside each frame


@dataclass(frozen=True, kw_only=True, eq=False)
class PictureEncoder:
    fingerprint: str
    side: int
    network: Network  # (side, side, 3) RGB bytes -> (width,)

    def __call__(self, picture: Picture, budget: Budget) -> Vectors:
        budget.spend(_SECONDS_FOR_EACH_PICTURE)
        # Squeezed to a square, since a centre crop would cut off the caption.
        return _checked(self.network([resize(picture, self.side, self.side)]))


@dataclass(frozen=True, kw_only=True, eq=False)
class TextEncoder:
    fingerprint: str
    tokenise: Callable[[str], list[Array]]  # the token ids of each piece of a text
    network: Network  # (tokens,) -> (width,)
    seconds_for_each_token: float

    def __call__(self, texts: Sequence[str], budget: Budget) -> list[Vectors]:
        """For the texts of one post: a row for each piece, as far as `budget` reaches."""
        network = OncePerWindow(self.network, budget, self.seconds_for_each_token)
        found: dict[str, Vectors] = {}  # an animation repeats its caption
        for text in texts:
            if text not in found:
                budget.spend(len(text) * _SECONDS_FOR_EACH_LETTER)
                found[text] = _checked(network(self.tokenise(text)))
            budget.spend(len(found[text]) * _SECONDS_FOR_EACH_ROW)
        return [found[text] for text in texts]


Encoder = PictureEncoder | TextEncoder


def _checked(rows: Sequence[Array]) -> Vectors:
    vectors = np.stack(rows).astype(np.float16) if rows else np.zeros((0, 0), np.float16)
    if not np.isfinite(vectors).all():
        raise FloatingPointError("The encoder gave a value that is not finite.")
    return vectors
