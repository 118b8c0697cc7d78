"""Stages two and three: ATIN, then MemeTAG under ArcFace and the reconstruction loss."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from memetag.models.bundles.manifest import DetectorSpec
from memetag.models.detectors.memetag import (
    HARMFUL,
    ArcFace,
    MemeTag,
    MemeTagDetector,
    window_inputs,
)
from memetag.models.detectors.paired import PairEncoders, Standardise, serialise
from memetag.models.encoders.clip import Clip
from memetag.trainer.data.samples import Progress, Sample
from memetag.trainer.fit.atin import fit_atin
from memetag.trainer.fit.fitting import Fitted, by_source, calibrated, optimise, require_both
from memetag.trainer.fit.keywords import KEYWORDS, PADDING, Keywords, embed_words
from memetag.trainer.fit.tasks import Tasks, classification_loss
from memetag.trainer.settings import TrainSettings

_FILE = "memetag.safetensors"
_SHARED_WIDTH = 1024
_MOST_TAGS = 2000


def split_memes(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """The rows that MemeTAG is trained on, and those that it is calibrated on."""
    train = [s for s in samples if s.example.split == "train"]
    val = [s for s in samples if s.example.split == "val" and s.example.harmful is not None]
    require_both(HARMFUL, *([s.example.harmful for s in split] for split in (train, val)))
    return train, val


def fit_memetag(
    train: Sequence[Sample],
    val: Sequence[Sample],
    keywords: Keywords,
    encoder: Clip,
    settings: TrainSettings,
    progress: Progress,
) -> Fitted:
    both = PairEncoders(encoder.picture, encoder.text)
    torch.manual_seed(settings.seed)
    examples = [sample.example for sample in train]
    tasks = Tasks.of(examples)
    labels = tasks.labels(examples)
    targets, tags, tag_vectors = _tag_targets(keywords, encoder, tasks, labels, settings, progress)

    # Each window of a long text is a row, and together they weigh as one meme.
    image, text, counts = window_inputs([sample.pair(both) for sample in train])
    meme = torch.arange(len(train)).repeat_interleave(torch.tensor(counts))
    weights = 1 / torch.tensor(counts)[meme]

    network = MemeTag(image.shape[1], _SHARED_WIDTH, tasks.sizes, len(tags))
    network.image.scale.fit(image)
    network.text.scale.fit(text)
    _start_classes_from_their_names(network, tasks, encoder)

    def loss(rows: Tensor) -> Tensor:
        cosines, tag = network(image[rows], text[rows])
        truth, target = labels[meme[rows]], targets[meme[rows]]
        return joint_loss(cosines, tag, truth, target, weights[rows], settings)

    adam = torch.optim.AdamW(network.parameters(), lr=1e-4, weight_decay=1e-4, fused=True)
    optimise(
        "MemeTAG",
        network,
        adam,
        loss,
        rows=len(meme),
        batch=32,
        epochs=settings.epochs,
        progress=progress,
    )
    network.tag_vectors.copy_(tag_vectors)
    network.tag_centre.copy_(network(image, text)[1].mean(dim=0))

    margins, _, _ = network.worst_windows([sample.pair(both) for sample in val])
    options = MemeTagDetector.Options(
        encoder=encoder.name,
        width=image.shape[1],
        shared_width=_SHARED_WIDTH,
        tasks=tasks.classes,
        tags=tags if settings.reconstruction else [],  # an untrained reconstruction names noise
    )
    network.tag_vectors = network.tag_vectors[: len(options.tags)]
    spec = DetectorSpec(
        name="memetag",
        kind=MemeTagDetector.kind,
        needs="meme",
        scores={HARMFUL: calibrated(margins.tolist(), [s.example.harmful for s in val])},
        files=[_FILE],
        options=options.model_dump(),
        about=f"MemeTAG on {encoder.name}; keywords from {keywords.origin}",
        trained_on=by_source(examples),
    )
    return Fitted(spec, {_FILE: serialise(network)})


def joint_loss(
    cosines: Sequence[Tensor],
    tag: Tensor,
    labels: Tensor,
    target: Tensor,
    weights: Tensor,
    settings: TrainSettings,
) -> Tensor:
    logits = [
        ArcFace.logits(task, truth.clamp(min=0), settings.margin)
        for task, truth in zip(cosines, labels.T, strict=True)
    ]
    distance = 1 - functional.cosine_similarity(tag, target)  # (13)
    auxiliary = (distance * weights).sum() / weights.sum()
    share = settings.reconstruction
    return (1 - share) * classification_loss(logits, labels, weights) + share * auxiliary  # (14)


def _tag_targets(
    keywords: Keywords,
    encoder: Clip,
    tasks: Tasks,
    labels: Tensor,
    settings: TrainSettings,
    progress: Progress,
) -> tuple[Tensor, list[str], Tensor]:
    """Each meme's tag embedding; the words that may be shown as tags; and their vectors."""
    counts = Counter(word for row in keywords.rows for word in row)
    words = {word: i for i, word in enumerate(counts)}
    vectors = torch.from_numpy(embed_words(list(words), encoder))
    scale = Standardise(vectors.shape[1])
    scale.fit(vectors)
    vectors = scale(vectors)
    rows = vectors[torch.tensor([[words[word] for word in row] for row in keywords.rows])]
    atin = fit_atin(rows, tasks, labels, settings.atin_heads, progress)

    # ATIN's output is not in CLIP's space, so the tags go through it too.
    tags = [word for word, _ in counts.most_common(_MOST_TAGS) if word != PADDING]
    alone = atin(vectors[[words[tag] for tag in tags], None].expand(-1, KEYWORDS, -1))
    return atin(rows), tags, functional.normalize(alone - alone.mean(dim=0), dim=-1)


@torch.no_grad()
def _start_classes_from_their_names(network: MemeTag, tasks: Tasks, encoder: Clip) -> None:
    network.eval()
    for head, (task, classes) in zip(network.heads, tasks.classes.items(), strict=True):
        assert isinstance(head, ArcFace)
        names = ["a harmless meme", "a harmful meme"] if task == HARMFUL else classes
        vectors = embed_words([name.replace("_", " ") for name in names], encoder)
        head.weight.copy_(network.text(torch.from_numpy(vectors)))
