"""The labels of any number of tasks as one matrix, with gaps."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from memetag.models.detectors.memetag import HARMFUL
from memetag.trainer.data.examples import Example

MISSING = -1

_HARMFUL_FOR_EACH_HARMLESS = 0.1
_BALANCE = 0.5  # at 1, harm would weigh that much in every source


@dataclass(frozen=True)
class Tasks:
    classes: dict[str, list[str]]

    @classmethod
    def of(cls, examples: Sequence[Example]) -> Self:
        names = sorted({task for example in examples for task in example.tasks})
        seen = {
            task: sorted({e.tasks[task] for e in examples if task in e.tasks}) for task in names
        }
        return cls({HARMFUL: ["no", "yes"]} | {t: c for t, c in seen.items() if len(c) > 1})

    @property
    def sizes(self) -> list[int]:
        return [len(classes) for classes in self.classes.values()]

    def labels(self, examples: Sequence[Example]) -> Tensor:
        """(rows, tasks)"""
        others = list(self.classes.items())[1:]
        return torch.tensor(
            [
                [MISSING if e.harmful is None else int(e.harmful)]
                + [names.index(e.tasks[t]) if t in e.tasks else MISSING for t, names in others]
                for e in examples
            ]
        )


def balanced_weights(examples: Sequence[Example]) -> Tensor:
    """Harm weighs more where it is rare, so that telling the source gains less."""
    counts = Counter((example.source, example.harmful) for example in examples)

    def weight(example: Example) -> float:
        harmful, harmless = counts[example.source, True], counts[example.source, False]
        if not (example.harmful and harmless):
            return 1
        return float((_HARMFUL_FOR_EACH_HARMLESS * harmless / harmful) ** _BALANCE)

    return torch.tensor([weight(example) for example in examples], dtype=torch.float32)


def classification_loss(logits: Sequence[Tensor], labels: Tensor, weights: Tensor) -> Tensor:
    """Cross-entropy summed over the tasks; a missing label adds nothing. (12)"""
    losses = [
        functional.cross_entropy(task, truth, ignore_index=MISSING, reduction="none")
        for task, truth in zip(logits, labels.T, strict=True)
    ]
    return (torch.stack(losses).sum(dim=0) * weights).sum() / weights.sum()
