"""What the training stages share: the loop, the check on the data, and calibration."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from memetag.models.bundles.manifest import Calibration, DetectorSpec, Score
from memetag.models.detectors.paired import Pair, PairEncoders
from memetag.models.encoders.clip import Clip
from memetag.models.encoders.text_model import TextModel
from memetag.models.errors import DataError
from memetag.trainer.data.examples import Example
from memetag.trainer.data.samples import Progress
from memetag.trainer.fit.memory import Memory

_FEWEST_STEPS = 400  # a small data set gets more passes, up to `_MOST_EPOCHS`
_MOST_EPOCHS = 70
_FLATTEST = 0.01  # a slope: a few unlucky rows must not turn a score upside down


@dataclass(frozen=True)
class Fitted:
    spec: DetectorSpec
    files: Mapping[str, bytes]

    @classmethod
    def of(cls, spec: DetectorSpec, files: Mapping[str, bytes], memory: Memory) -> Self:
        name = f"{spec.name}.memory.safetensors"
        return cls(spec.model_copy(update={"memory": name}), {**files, name: memory.to_bytes()})


@dataclass(frozen=True)
class Inputs:
    """Where the gate or MemeTAG gets its vectors. Without a text model, CLIP takes the words."""

    clip: Clip
    text_model: TextModel | None = None
    files: Mapping[str, bytes] = field(default_factory=dict)  # the text model's

    @property
    def encoders(self) -> PairEncoders:
        words = self.text_model.windows if self.text_model else self.clip.text
        return PairEncoders(self.clip.picture, words)

    @property
    def about(self) -> str:
        return self.clip.name + (" and the text model" if self.text_model else "")

    def options(self, pair: Pair) -> dict[str, Any]:
        return {
            "encoder": self.clip.name,
            "width": len(pair.image),
            "text_model": self.text_model and self.text_model.spec,
            "text_width": pair.text.shape[1],
        }


def optimise(
    description: str,
    module: nn.Module,
    optimiser: torch.optim.Optimizer,
    loss: Callable[[Tensor], Tensor],
    *,
    rows: int,
    batch: int,
    epochs: int,
    progress: Progress,
) -> None:
    """`loss` takes row numbers. The module ends as its average over the later half of the epochs.

    Validation sets are too small to pick one epoch by, and the average is steadier than any.
    """
    epochs = max(epochs, min(_MOST_EPOCHS, _FEWEST_STEPS // math.ceil(rows / batch)))
    average = AveragedModel(module)
    module.train()
    with progress(description, epochs) as advance:
        for epoch in range(epochs):
            for chosen in torch.split(torch.randperm(rows), batch):
                optimiser.zero_grad()
                torch.autograd.backward(loss(chosen))
                optimiser.step()
            if epoch >= epochs // 2:
                average.update_parameters(module)
            advance()
    module.load_state_dict(average.module.state_dict())
    module.eval().requires_grad_(False)


def require_both(what: str, train: Iterable[bool | None], val: Iterable[bool | None]) -> None:
    for split, labels, fewest in (("training", train, 5), ("validation", val, 2)):
        counts = Counter(labels)
        if min(counts[True], counts[False]) < fewest:
            raise DataError(
                f"There are {counts[True]} {split} rows with text that are {what} and "
                f"{counts[False]} that are not: give at least {fewest} of each."
            )


def calibrated(margins: Sequence[float], labels: Sequence[bool | None]) -> Score:
    """From the validation rows. Until its threshold is set, the score flags nothing."""
    x, y = np.array(margins), np.array(labels, bool)
    spread = float(x.std()) or 1.0
    # The penalty keeps the slope finite where a small validation set is separable.
    fit = LogisticRegression(C=10).fit(((x - x.mean()) / spread)[:, None], y)
    slope = max(fit.coef_[0, 0], _FLATTEST) / spread
    return Score(
        threshold=1,
        calibration=Calibration(slope=slope, intercept=fit.intercept_[0] - slope * x.mean()),
        validation={"rows": len(y), "auroc": round(roc_auc_score(y, x), 4)},
    )


def by_source(examples: Iterable[Example]) -> dict[str, int]:
    return dict(Counter(example.source for example in examples))


def of_split(examples: Iterable[Example], split: str) -> list[Example]:
    return [example for example in examples if example.split == split]
