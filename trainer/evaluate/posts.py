"""Whole posts as rows to train on. A post's label does not say which of its parts earned it."""

from collections.abc import Sequence

from memetag.models.bundles.bundle import Bundle
from memetag.trainer.data.examples import Example
from memetag.trainer.data.samples import Sampler
from memetag.trainer.evaluate.evaluation import judge_examples


def training_rows(
    examples: Sequence[Example], base: Bundle | None, sampler: Sampler
) -> list[Example]:
    """All of a harmless post is harmless. Of a harmful one, only the worst part is trained on.

    That is the part that `base` finds worst or, without one, the bundle that ships.
    """
    rows, harmful = [], []
    for example in examples:
        if not example.is_post:
            rows.append(example)
        elif not example.image:
            rows.append(example.caption_row())
        elif example.harmful or any(example.scores.values()):
            harmful.append(example)
        else:
            rows += example.parts()
            if example.caption and example.harmful is False:
                rows.append(example.caption_row())
    if harmful:
        judged = judge_examples(harmful, sampler.pipeline(base or Bundle.open()), sampler.progress)
        rows += [row.worst for row in judged if row.worst]
    return rows
