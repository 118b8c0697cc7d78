"""The network of "MemeTAG: Keyword-Driven Meme Classification through Tag Embedding
Reconstruction".

Numbers in brackets are the paper's equations. Sizes that it leaves open are MemeCLIP's.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from pydantic import PositiveInt

from memetag.models.bundles.manifest import DetectorSpec
from memetag.models.detectors.detector import Finding
from memetag.models.detectors.layers import (
    Head,
    Tensor,
    Weights,
    layer_norm,
    linear,
    relu,
    standardised,
    unit,
)
from memetag.models.detectors.paired import Pair, PairDetector, PairOptions
from memetag.models.detectors.tags import MOST_TAGS, TagRule, shown
from memetag.models.runtime.device import Runtime
from memetag.models.runtime.network import Array

HARMFUL = "harmful"  # the task behind the score; it is always first, with the classes no and yes
_ALPHA = 0.2
_CANDIDATE_TAGS = 60

Dropout = Callable[[Tensor, float], Tensor]  # from values and a rate


class MemeTagDetector(PairDetector):
    kind = "memetag"

    class Options(PairOptions):
        shared_width: PositiveInt
        tasks: dict[str, list[str]]  # the classes of each, in the order of the heads
        tags: list[str]
        tag_rules: list[TagRule] | None = None  # with none, the nearest tags are shown

    def __init__(self, spec: DetectorSpec, files: Mapping[str, bytes], runtime: Runtime) -> None:
        options = self.options = self.Options.model_validate(spec.options)
        shapes = {"tag_vectors": (len(options.tags), options.width), "tag_centre": (options.width,)}
        for i, classes in enumerate(options.tasks.values()):
            shapes[f"heads.{i}.weight"] = len(classes), options.shared_width
        self._least_near = np.array([rule.least for rule in options.tag_rules or ()])
        super().__init__(spec, files, runtime, partial(memetag, tasks=len(options.tasks)), shapes)

    def findings(self, pairs: list[Pair]) -> list[Finding]:
        margins, cosines, tag = worst_windows(self.network, pairs)
        near = nearness(self.weights, tag)
        tasks = list(zip(self.options.tasks.items(), cosines, strict=True))[1:]
        findings = []
        for row, margin in enumerate(margins.tolist()):
            labels = {task: classes[found[row].argmax()] for (task, classes), found in tasks}
            tags = self._tags(near[row], pairs[row].words)
            findings.append(Finding({HARMFUL: margin}, labels, tags))
        return findings

    def _tags(self, near: Array, words: str) -> tuple[str, ...]:
        tags, rules = self.options.tags, self.options.tag_rules
        nearest = np.argsort(-near)[:_CANDIDATE_TAGS]
        if rules is None:
            return tuple(tags[i] for i in nearest[:MOST_TAGS])
        possible = nearest[near[nearest] >= self._least_near[nearest]].tolist()
        return shown(((tags[i], rules[i], float(near[i])) for i in possible), words)


def _keep_all(x: Tensor, rate: float) -> Tensor:
    return x


def memetag(
    w: Weights, image: Tensor, text: Tensor, *, tasks: int, dropout: Dropout = _keep_all
) -> list[Tensor]:
    """Each task's cosines (batch, classes), and then the reconstructed tag (batch, width)."""
    fused = branch(w, "image", image, dropout) * branch(w, "text", text, dropout)  # (8)
    hidden = unit(dropout(relu(linear(w, "pre_output.1", dropout(fused, 0.4))), 0.2))  # (9)
    cosines = [hidden @ unit(w[f"heads.{i}.weight"]).T for i in range(tasks)]  # (10)
    tag = linear(w, "reconstruction.2", relu(linear(w, "reconstruction.0", fused)))
    return [*cosines, unit(tag)]


def branch(w: Weights, name: str, x: Tensor, dropout: Dropout = _keep_all) -> Tensor:
    """One modality's way into the shared space."""
    x = standardised(w, f"{name}.scale", x)
    projected = dropout(linear(w, f"{name}.projection.0", x), 0.1)  # (3, 4)
    narrow = relu(linear(w, f"{name}.adapter.0", projected, bias=False))
    adapted = relu(linear(w, f"{name}.adapter.2", narrow, bias=False))  # (5)
    return layer_norm(w, f"{name}.norm", _ALPHA * adapted + (1 - _ALPHA) * projected)  # (6, 7)


def nearness(w: Weights, tag: Tensor) -> Tensor:  # (batch, width) -> (batch, tags)
    return (tag - w["tag_centre"]) @ w["tag_vectors"].T


def window_inputs(pairs: Sequence[Pair]) -> tuple[Array, Array, list[int]]:
    """A row for each window of each text, beside its picture, and the count for each picture."""
    counts = [len(pair.text) for pair in pairs]
    image = np.stack([pair.image for pair in pairs], dtype=np.float32).repeat(counts, axis=0)
    return image, np.concatenate([pair.text for pair in pairs], dtype=np.float32), counts


def worst_windows(network: Head, pairs: Sequence[Pair]) -> tuple[Array, list[Array], Array]:
    """The margin of harm, the cosines and the tag of each picture's most harmful window."""
    image, text, counts = window_inputs(pairs)
    *cosines, tag = network(image, text)
    margin = cosines[0][:, 1] - cosines[0][:, 0]
    starts = np.cumsum([0, *counts[:-1]])
    worst = [i + margin[i : i + n].argmax() for i, n in zip(starts, counts, strict=True)]
    return margin[worst], [task[worst] for task in cosines], tag[worst]
