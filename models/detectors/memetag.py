"""The network of "MemeTAG: Keyword-Driven Meme Classification through Tag Embedding
Reconstruction".

Numbers in brackets are the paper's equations. Sizes that it leaves open are MemeCLIP's.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from memetag.models.bundles.manifest import DetectorSpec
from memetag.models.detectors.detector import Finding
from memetag.models.detectors.paired import Pair, PairDetector, PairOptions, Standardise, filled
from memetag.models.detectors.tags import MOST_TAGS, TagRule, shown
from memetag.models.runtime.device import Runtime

HARMFUL = "harmful"  # the task behind the score; it is always first, with the classes no and yes
_ALPHA = 0.2
_SCALE = 30.0
_ROWS_AT_ONCE = 1024  # a long text on many frames makes thousands
_CANDIDATE_TAGS = 60


class MemeTagDetector(PairDetector):
    kind = "memetag"

    class Options(PairOptions):
        shared_width: PositiveInt
        tasks: dict[str, list[str]]  # the classes of each, in the order of the heads
        tags: list[str]
        tag_rules: list[TagRule] | None = None  # with none, the nearest tags are shown

    def __init__(self, spec: DetectorSpec, files: Mapping[str, bytes], runtime: Runtime) -> None:
        super().__init__(spec, files, runtime)
        options = self.options = self.Options.model_validate(spec.options)
        classes = [len(names) for names in options.tasks.values()]
        self.network = filled(
            lambda: MemeTag(*options.widths, options.shared_width, classes, len(options.tags)),
            files[spec.files[0]],
        ).to(runtime.device)

    def findings(self, pairs: list[Pair]) -> list[Finding]:
        margins, cosines, tag = self.network.worst_windows(pairs)
        candidates = self.network.nearness(tag).topk(min(_CANDIDATE_TAGS, len(self.options.tags)))
        nearness, nearest = (x.tolist() for x in candidates)
        tasks = list(zip(self.options.tasks.items(), cosines, strict=True))[1:]
        findings = []
        for row, margin in enumerate(margins.tolist()):
            labels = {task: classes[int(found[row].argmax())] for (task, classes), found in tasks}
            tags = self._tags(nearest[row], nearness[row], pairs[row].words)
            findings.append(Finding({HARMFUL: margin}, labels, tags))
        return findings

    def _tags(self, nearest: list[int], nearness: list[float], words: str) -> tuple[str, ...]:
        tags, rules = self.options.tags, self.options.tag_rules
        if rules is None:
            return tuple(tags[i] for i in nearest[:MOST_TAGS])
        candidates = zip(nearest, nearness, strict=True)
        return shown(((tags[i], rules[i], cosine) for i, cosine in candidates), words)


def window_inputs(pairs: Sequence[Pair]) -> tuple[Tensor, Tensor, list[int]]:
    """A row for each window of each text, beside its picture, and the count for each picture."""
    counts = [len(pair.text) for pair in pairs]
    image = np.stack([pair.image for pair in pairs], dtype=np.float32).repeat(counts, axis=0)
    text = np.concatenate([pair.text for pair in pairs], dtype=np.float32)
    return torch.from_numpy(image), torch.from_numpy(text), counts


class Branch(nn.Module):
    """One modality's way into the shared space."""

    def __init__(self, width: int, shared: int) -> None:
        super().__init__()
        self.scale = Standardise(width)
        self.projection = nn.Sequential(nn.Linear(width, shared), nn.Dropout(0.1))
        self.adapter = nn.Sequential(
            nn.Linear(shared, shared // 4, bias=False),
            nn.ReLU(),
            nn.Linear(shared // 4, shared, bias=False),
            nn.ReLU(),
        )
        self.norm = nn.LayerNorm(shared)
        # (1 + a)(1 + b) holds a and b as well as their product. From a bias of 0, what the picture
        # or the words say alone is lost in the fusion: validation AUROC is 0.79 rather than 0.87.
        nn.init.ones_(self.norm.bias)

    def forward(self, x: Tensor) -> Tensor:
        projected = self.projection(self.scale(x))  # (3, 4)
        adapted = self.adapter(projected)  # (5)
        blended: Tensor = self.norm(_ALPHA * adapted + (1 - _ALPHA) * projected)  # (6, 7)
        return blended


class ArcFace(nn.Module):
    def __init__(self, shared: int, classes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(classes, shared))

    def forward(self, x: Tensor) -> Tensor:
        """The plain cosines, which are what is served. (10)"""
        return functional.normalize(x, dim=-1) @ functional.normalize(self.weight, dim=-1).T

    @staticmethod
    def logits(cosines: Tensor, labels: Tensor, margin: float) -> Tensor:
        """For training: the true class's angle is widened by the margin. (11)"""
        angles = cosines.clamp(-1 + 1e-6, 1 - 1e-6).acos()
        true_class = functional.one_hot(labels, cosines.shape[1])
        return _SCALE * torch.cos(angles + margin * true_class)


class MemeTag(nn.Module):
    tag_vectors: Tensor  # (tags, width): each tag through ATIN, centred, of unit length
    tag_centre: Tensor  # (width,): the mean reconstruction

    def __init__(
        self, width: int, text_width: int, shared: int, classes: Sequence[int], tags: int
    ) -> None:
        super().__init__()
        self.image, self.text = Branch(width, shared), Branch(text_width, shared)
        self.pre_output = nn.Sequential(
            nn.Dropout(0.4), nn.Linear(shared, shared), nn.ReLU(), nn.Dropout(0.2)
        )
        self.heads = nn.ModuleList(ArcFace(shared, n) for n in classes)
        self.reconstruction = nn.Sequential(
            nn.Linear(shared, shared // 2), nn.ReLU(), nn.Linear(shared // 2, width)
        )
        self.register_buffer("tag_vectors", torch.zeros(tags, width))
        self.register_buffer("tag_centre", torch.zeros(width))

    def forward(self, image: Tensor, text: Tensor) -> tuple[list[Tensor], Tensor]:
        """Each task's cosines (batch, classes), and the reconstructed tag (batch, width)."""
        fused = self.image(image) * self.text(text)  # (8)
        hidden = self.pre_output(fused)  # (9)
        tag = functional.normalize(self.reconstruction(fused), dim=-1)
        return [head(hidden) for head in self.heads], tag

    def worst_windows(self, pairs: Sequence[Pair]) -> tuple[Tensor, list[Tensor], Tensor]:
        """The margin of harm, the cosines and the tag of each picture's most harmful window."""
        image, text, counts = window_inputs(pairs)
        device = self.tag_centre.device
        chunks = zip(
            torch.split(image, _ROWS_AT_ONCE), torch.split(text, _ROWS_AT_ONCE), strict=True
        )
        results = [self(i.to(device), t.to(device)) for i, t in chunks]
        cosines = [torch.cat(task) for task in zip(*(c for c, _ in results), strict=True)]
        tag = torch.cat([tag for _, tag in results])
        margin = (cosines[0][:, 1] - cosines[0][:, 0]).cpu()
        starts = np.cumsum([0, *counts[:-1]])
        worst = [
            int(s + m.argmax()) for s, m in zip(starts, torch.split(margin, counts), strict=True)
        ]
        return margin[worst], [task[worst] for task in cosines], tag[worst]

    def nearness(self, tag: Tensor) -> Tensor:  # (batch, width) -> (batch, tags)
        return (tag - self.tag_centre) @ self.tag_vectors.T
