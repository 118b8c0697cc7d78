"""Stages two and three: ATIN, then MemeTAG under ArcFace and the reconstruction loss."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor
from torch.nn import functional

from memetag.models.budget import Budget
from memetag.models.bundles.manifest import DetectorSpec
from memetag.models.detectors.layers import standardised
from memetag.models.detectors.memetag import (
    HARMFUL,
    MemeTagDetector,
    branch,
    nearness,
    window_inputs,
    worst_windows,
)
from memetag.models.detectors.paired import Pair
from memetag.trainer.data.examples import Example
from memetag.trainer.data.samples import Progress, Sample
from memetag.trainer.data.splits import folds_of
from memetag.trainer.fit.atin import fit_atin
from memetag.trainer.fit.fitting import (
    Fitted,
    Inputs,
    by_source,
    calibrated,
    optimise,
    require_both,
)
from memetag.trainer.fit.keywords import KEYWORDS, PADDING, Keywords, embed_words
from memetag.trainer.fit.linear import Correction, fit_line, shifts
from memetag.trainer.fit.memory import memory_of
from memetag.trainer.fit.networks import MemeTag, Standardise, serialise, weights_of
from memetag.trainer.fit.tags import tag_rules
from memetag.trainer.fit.tasks import Tasks, balanced_weights, classification_loss
from memetag.trainer.settings import TrainSettings

_FILE, _LINE = "memetag.safetensors", "memetag.correction.safetensors"
_MOST_TAGS = 2000
_FOLDS = 4
_SCALE = 30.0
_ONLY_IF_FLAGGED = {"target": [HARMFUL], "group": [HARMFUL, "hate_speech"]}


@dataclass(frozen=True, kw_only=True)
class _Tags:
    """What ATIN makes of the keywords."""

    targets: Tensor  # (memes, width), and 0 for a meme that has no keywords
    names: list[str]
    vectors: Tensor  # (tags, width)


@dataclass(frozen=True)
class _Model:
    network: MemeTag
    line: Correction

    def judge(self, pairs: Sequence[Pair]) -> tuple[Tensor, Tensor]:
        """The margins of harm, and the nearness of each tag."""
        margins, _, tag = worst_windows(self.network.served(), pairs)
        near = nearness(weights_of(self.network), torch.from_numpy(tag))
        return torch.from_numpy(margins + shifts(self.line, pairs)), near


def split_memes(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """The rows that MemeTAG is trained on, and the others that it is calibrated on."""
    train = [s for s in samples if s.example.split == "train"]
    val = [s for s in samples if s.example.split == "val" and s.example.harmful is not None]
    require_both(HARMFUL, *([s.example.harmful for s in split] for split in (train, val)))
    return train, val


def fit_memetag(
    train: Sequence[Sample],
    val: Sequence[Sample],
    keywords: Keywords,
    inputs: Inputs,
    settings: TrainSettings,
    progress: Progress,
) -> tuple[Fitted, list[float]]:
    """And the score of each row of `train` and `val`, by a network that had not seen that row.

    Harm is too rare for a validation split alone to set a threshold by.
    """
    torch.manual_seed(settings.seed)
    examples, pairs = [s.example for s in train], [s.pair(inputs.encoders) for s in train]
    tasks = Tasks.of(examples)
    tags = _tags(keywords, inputs, tasks, tasks.labels(examples), settings, progress)

    def fitted_on(rows: Sequence[int], description: str) -> _Model:
        chosen = [(examples[i], pairs[i], tags.targets[i]) for i in rows]
        return _fit(description, chosen, tasks, tags, inputs, settings, progress)

    margins, near = torch.zeros(len(train)), torch.zeros(len(train), len(tags.names))
    folds = np.array(folds_of(train, inputs.encoders.picture, _FOLDS))
    for fold in np.unique(folds):
        seen, unseen = (np.flatnonzero(rows).tolist() for rows in (folds != fold, folds == fold))
        if not {True, False} <= {examples[i].harmful for i in seen}:
            seen += unseen  # a class is all near-copies, and without it each row would score wrong
        model = fitted_on(seen, f"MemeTAG, fold {fold + 1}")
        margins[unseen], near[unseen] = model.judge([pairs[i] for i in unseen])
    model = fitted_on(range(len(train)), "MemeTAG")
    in_val, _ = model.judge([sample.pair(inputs.encoders) for sample in val])
    held_out = [*margins.tolist(), *in_val.tolist()]
    known = zip(held_out, [sample.example.harmful for sample in [*train, *val]], strict=True)
    score = calibrated(*zip(*((m, label) for m, label in known if label is not None), strict=True))

    described = [i for i, row in enumerate(keywords.rows) if row[0] != PADDING]
    rules = tag_rules(
        tags.names,
        tags.vectors.numpy(),
        near[described].numpy(),
        [keywords.rows[i] for i in described],
        [pairs[i].words for i in described],
    )
    # An untrained reconstruction names noise.
    shown = [i for i, r in enumerate(rules) if r.said is not None and settings.reconstruction]
    model.network.tag_vectors = model.network.tag_vectors[shown]
    options = MemeTagDetector.Options(
        **inputs.options(pairs[0]),
        shared_width=settings.shared_width,
        tasks=tasks.classes,
        tags=[tags.names[i] for i in shown],
        tag_rules=[rules[i] for i in shown],
    )
    files = {_FILE: serialise(weights_of(model.network)), **inputs.files}
    spec = DetectorSpec(
        name="memetag",
        kind=MemeTagDetector.kind,
        needs="meme",
        scores={HARMFUL: score},
        files=list(files),
        options=options.model_dump(),
        correction=_LINE,
        labels_if={task: by for task, by in _ONLY_IF_FLAGGED.items() if task in tasks.classes},
        about=f"MemeTAG on {inputs.about}; keywords from {keywords.origin}",
        trained_on=by_source(examples),
    )
    files[_LINE] = safetensors.numpy.save(model.line)
    memory = memory_of([pair.summary for pair in pairs], [bool(e.harmful) for e in examples])
    return Fitted.of(spec, files, memory), [score.calibration(margin) for margin in held_out]


def _fit(
    description: str,
    memes: Sequence[tuple[Example, Pair, Tensor]],
    tasks: Tasks,
    tags: _Tags,
    inputs: Inputs,
    settings: TrainSettings,
    progress: Progress,
) -> _Model:
    examples, pairs, targets = zip(*memes, strict=True)
    labels, target = tasks.labels(examples), torch.stack(targets)
    votes = np.array([e.scores.get(HARMFUL, e.harmful) for e in examples], np.float32)
    balance = balanced_weights(examples)

    # Each window of a long text is a row, and together they weigh as one meme.
    *vectors, counts = window_inputs(pairs)
    image, text = map(torch.from_numpy, vectors)
    meme = torch.arange(len(memes)).repeat_interleave(torch.tensor(counts))
    weights = (balance / torch.tensor(counts))[meme]

    widths = image.shape[1], text.shape[1], settings.shared_width
    network = MemeTag(*widths, tasks.sizes, len(tags.names))
    network.image.scale.fit(image)
    network.text.scale.fit(text)
    _start_classes_from_their_names(network, tasks, inputs)

    def loss(rows: Tensor) -> Tensor:
        *cosines, tag = network(image[rows], text[rows])
        truth, vote = labels[meme[rows]], torch.from_numpy(votes)[meme[rows]]
        # Half a vote is harmful in half of the passes.
        truth[:, 0] = torch.where(vote.isnan(), truth[:, 0], torch.rand(len(rows)) < vote)
        return joint_loss(cosines, tag, truth, target[meme[rows]], weights[rows], settings)

    adam = torch.optim.AdamW(network.parameters(), lr=1e-4, weight_decay=1e-4, fused=True)
    sizes = {"rows": len(meme), "batch": 32, "epochs": settings.epochs}
    optimise(description, network, adam, loss, **sizes, progress=progress)
    network.tag_vectors.copy_(tags.vectors)
    network.tag_centre.copy_(network(image, text)[-1].mean(dim=0))
    spread = settings.linear_weight * float(worst_windows(network.served(), pairs)[0].std(ddof=1))
    return _Model(network, fit_line(pairs, votes, balance.numpy(), spread))


def arcface(cosines: Tensor, labels: Tensor, margin: float) -> Tensor:
    """The logits for training: the true class's angle is widened by the margin. (11)"""
    angles = cosines.clamp(-1 + 1e-6, 1 - 1e-6).acos()
    true_class = functional.one_hot(labels, cosines.shape[1])
    return _SCALE * torch.cos(angles + margin * true_class)


def joint_loss(
    cosines: Sequence[Tensor],
    tag: Tensor,
    labels: Tensor,
    target: Tensor,
    weights: Tensor,
    settings: TrainSettings,
) -> Tensor:
    logits = [
        arcface(task, truth.clamp(min=0), settings.margin)
        for task, truth in zip(cosines, labels.T, strict=True)
    ]
    distance = 1 - functional.cosine_similarity(tag, target)  # (13); constant for a target of 0
    auxiliary = (distance * weights).sum() / weights.sum()
    share = settings.reconstruction
    return (1 - share) * classification_loss(logits, labels, weights) + share * auxiliary  # (14)


def _tags(
    keywords: Keywords,
    inputs: Inputs,
    tasks: Tasks,
    labels: Tensor,
    settings: TrainSettings,
    progress: Progress,
) -> _Tags:
    described = [i for i, row in enumerate(keywords.rows) if row[0] != PADDING]
    counts = Counter(word for i in described for word in keywords.rows[i])
    words = {word: i for i, word in enumerate(counts)}
    vectors = torch.from_numpy(embed_words(list(words), inputs.clip))
    scale = Standardise(vectors.shape[1])
    scale.fit(vectors)
    vectors = standardised(scale.state_dict(prefix="scale."), "scale", vectors)
    rows = vectors[torch.tensor([[words[word] for word in keywords.rows[i]] for i in described])]
    atin = fit_atin(rows, tasks, labels[described], settings.atin_heads, progress)
    targets = torch.zeros(len(labels), vectors.shape[1])
    targets[described] = atin(rows)

    # ATIN's output is not in CLIP's space, so the tags go through it too.
    names = [word for word, _ in counts.most_common(_MOST_TAGS) if word != PADDING]
    alone = atin(vectors[[words[name] for name in names], None].expand(-1, KEYWORDS, -1))
    centred = functional.normalize(alone - alone.mean(dim=0), dim=-1)
    return _Tags(targets=targets, names=names, vectors=centred)


@torch.no_grad()
def _start_classes_from_their_names(network: MemeTag, tasks: Tasks, inputs: Inputs) -> None:
    weights = weights_of(network)
    for i, (task, classes) in enumerate(tasks.classes.items()):
        names = ["a harmless meme", "a harmful meme"] if task == HARMFUL else classes
        vectors = inputs.encoders.text([name.replace("_", " ") for name in names], Budget())
        first = np.stack([rows[0] for rows in vectors], dtype=np.float32)
        weights[f"heads.{i}.weight"].copy_(branch(weights, "text", torch.from_numpy(first)))
