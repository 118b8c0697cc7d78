"""A refresh: new labels correct a bundle's scores, and what it knew stays.

Each detector keeps its weights and gains a linear correction. The correction fits the new labels,
at a cost that grows with how far it would move the scores of the detector's old training rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import safetensors.numpy
import torch
from scipy.special import logit
from torch import Tensor
from torch.nn import functional

from memetag.models.budget import Budget
from memetag.models.bundles.bundle import Bundle
from memetag.models.bundles.manifest import MEME
from memetag.models.detectors import Detector
from memetag.models.detectors.memetag import HARMFUL
from memetag.models.features import Frame
from memetag.trainer.data.examples import Example
from memetag.trainer.fit.fitting import Fitted, by_source
from memetag.trainer.fit.memory import Memory, memory_of
from memetag.trainer.fit.thresholds import SUREST

# Moving every old score by one logit costs as much as this many new rows that are each one off.
_OLD_ROWS = 100
_NEW_ROW = 0.25 / _OLD_ROWS  # its weight in the memory that the next refresh starts from


@dataclass(frozen=True, kw_only=True)
class _Learner:
    """One detector, on the rows that it sees."""

    detector: Detector
    rows: list[int]
    summaries: np.ndarray
    memory: Memory
    inputs: Tensor  # (rows, width + 1), whitened
    start: Tensor  # (rows, scores): logits, with the threshold at 0
    change: Tensor  # (width + 1, scores): what is learnt

    def logits(self, total: int) -> Tensor:
        """(total, scores), and NaN in the rows that it does not see."""
        found = torch.full((total, self.start.shape[1]), math.nan, dtype=torch.float64)
        return found.index_put((torch.tensor(self.rows),), self.start + self.inputs @ self.change)


def refreshed(
    base: Bundle, detectors: Sequence[Detector], rows: Sequence[tuple[Example, Frame]]
) -> list[Fitted]:
    """Those of the bundle's detectors that the rows have labels for."""
    learners = [found for each in detectors if (found := _learner(each, base, rows))]
    if not learners:
        return []
    names = [name for learner in learners for name in learner.detector.spec.scores]
    labels = torch.tensor([[_label(e, name) for name in names] for e, _ in rows]).double()
    # A harmful post of no stated kind must be flagged by some score: the likeliest moves most.
    of_no_kind = torch.tensor([bool(e.harmful and 1 not in e.scores.values()) for e, _ in rows])
    may_flag = (labels != 0) & torch.tensor([name != MEME for name in names]) & of_no_kind[:, None]
    optimiser = torch.optim.LBFGS(
        [learner.change for learner in learners], max_iter=200, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimiser.zero_grad()
        logits = torch.cat([learner.logits(len(rows)) for learner in learners], dim=1)
        seen, logits = ~logits.isnan(), logits.nan_to_num()
        known, any_of = seen & ~labels.isnan(), seen & may_flag
        total = functional.binary_cross_entropy_with_logits(
            logits[known], labels[known], reduction="sum"
        )
        none_flags = (functional.logsigmoid(-logits) * any_of).sum(dim=1)[any_of.any(dim=1)]
        total = total - (-none_flags.expm1()).log().sum()
        total = total + sum(_OLD_ROWS / 2 * each.change.square().sum() for each in learners)
        torch.autograd.backward(total)
        return total

    optimiser.step(loss)  # type: ignore[no-untyped-call]
    return [_corrected(each, base, [rows[i][0] for i in each.rows]) for each in learners]


def _label(example: Example, score: str) -> float:
    """NaN if it is not known."""
    if score == MEME:  # whatever is harmful must pass the gate
        is_meme = example.meme if example.meme is not None else example.harmful or None
        return math.nan if is_meme is None else float(is_meme)
    if score in example.scores:
        return example.scores[score]
    if example.harmful is False or (example.harmful and score == HARMFUL):
        return float(example.harmful)
    return math.nan


def _learner(
    detector: Detector, base: Bundle, rows: Sequence[tuple[Example, Frame]]
) -> _Learner | None:
    spec = detector.spec
    seen = [
        i
        for i, (example, frame) in enumerate(rows)
        if all(encoder.fingerprint in frame.vectors for encoder in detector.encoders)
        and (example.harmful or any(not math.isnan(_label(example, n)) for n in spec.scores))
        and not (spec.needs == "meme" and example.meme is False)
    ]
    if not seen or not detector.encoders:
        return None
    frames = [rows[i][1] for i in seen]
    scores = [detector.scores(f, detector.detect([f], Budget())[0]) for f in frames]
    chances = np.array([[found[name] for name in spec.scores] for found in scores])
    thresholds = np.array([score.threshold for score in spec.scores.values()])
    now, limits = (logit(x.clip(SUREST, 1 - SUREST)) for x in (chances, thresholds))
    summaries = np.stack([detector.summary(frame) for frame in frames])
    if spec.memory:
        memory = Memory.from_bytes(base.files[spec.memory])
    else:  # the new rows stand in for the old ones, but may be too few to show how far rows differ
        least_spread = float(np.sqrt(np.square(summaries).mean())) / 2
        memory = memory_of(summaries, (now >= limits).any(axis=1).tolist(), least_spread)
    inputs = torch.from_numpy(memory.standardised(summaries) @ memory.whitening())
    return _Learner(
        detector=detector,
        rows=seen,
        summaries=summaries,
        memory=memory,
        inputs=inputs,
        start=torch.from_numpy(now - limits),
        change=inputs.new_zeros(inputs.shape[1], len(spec.scores)).requires_grad_(),
    )


def _corrected(learner: _Learner, base: Bundle, examples: Sequence[Example]) -> Fitted:
    spec, memory = learner.detector.spec, learner.memory
    slopes = np.array([score.calibration.slope for score in spec.scores.values()])
    change = memory.whitening() @ learner.change.detach().numpy() / slopes  # as margins
    weight = change[:-1].T / memory.spread
    new = {"weight": weight, "bias": change[-1] - weight @ memory.mean}
    correction = {
        name: np.ascontiguousarray(value + learner.detector.correction.get(name, 0), np.float32)
        for name, value in new.items()
    }
    file = f"{spec.name}.correction.safetensors"
    unmeasured: dict[str, object] = {"false_positive_rate": None, "validation": {}}
    counts = {s: n + spec.trained_on.get(s, 0) for s, n in by_source(examples).items()}
    update = {
        "correction": file,
        "scores": {name: s.model_copy(update=unmeasured) for name, s in spec.scores.items()},
        "trained_on": spec.trained_on | counts,
    }
    files = {name: base.files[name] for name in spec.files}
    return Fitted.of(
        spec.model_copy(update=update),
        files | {file: safetensors.numpy.save(correction)},
        memory.including(learner.summaries, _NEW_ROW),
    )
