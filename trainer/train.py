"""From data sets to a bundle, in one run."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from memetag.models.bundles import bundle as files
from memetag.models.bundles.bundle import Bundle, check_destination
from memetag.models.bundles.manifest import Manifest
from memetag.models.encoders.clip import Encoder, as_pretrained
from memetag.models.errors import DataError
from memetag.models.pipeline import Pipeline
from memetag.models.policy import Policy
from memetag.models.runtime.device import Runtime
from memetag.trainer.data.datasets import read_datasets
from memetag.trainer.data.examples import Example
from memetag.trainer.data.samples import Progress, Sample, Sampler
from memetag.trainer.data.splits import leaks, near_copies, with_splits
from memetag.trainer.evaluate.card import model_card
from memetag.trainer.evaluate.evaluation import assess
from memetag.trainer.fit.fitting import Fitted
from memetag.trainer.fit.gate import fit_gate, thumbnails
from memetag.trainer.fit.keywords import keywords_for
from memetag.trainer.fit.memetag import fit_memetag, split_memes
from memetag.trainer.fit.text import fit_text
from memetag.trainer.settings import DEFAULT_ENCODER, TrainSettings

log = logging.getLogger(__name__)

_LEAKS_SHOWN = 10


def train(
    data: Sequence[Path],
    out: Path,
    base: Bundle | None,
    settings: TrainSettings,
    progress: Progress,
    image_folders: Sequence[Path] = (),
) -> Bundle:
    """Train each part that there is data for, keep the others from `base`, and save the bundle."""
    check_destination(out)
    examples = read_datasets(data, image_folders)
    images = [e for e in examples if e.image]
    if not any(e.meme for e in images):  # then those with a harm label are the gate's memes
        images = [replace(e, meme=True) if _is_labelled_meme(e) else e for e in images]
    texts = [e for e in examples if not e.image and e.harmful is not None]
    has_gate_data = any(e.meme is False for e in images)
    has_memes = any(_is_labelled_meme(e) for e in images)
    if not base and not (has_gate_data and has_memes):
        lacking = "memes labelled harmful or not" if has_gate_data else "non-memes for the gate"
        raise DataError(f"The data has no {lacking}: add some, or keep that part: --from default.")
    if not (has_gate_data or has_memes or texts):
        raise DataError("The data has no harm labels and no non-memes: there is nothing to train.")

    runtime = Runtime.choose(settings)
    sampler = Sampler.load(runtime, progress, any_reading=not settings.reread)
    gate_encoder, meme_encoder = (
        Encoder.load(name, runtime) for name in _encoders(base, settings, has_gate_data, has_memes)
    )
    samples = _with_text(sampler.encode("Reading images", images, [gate_encoder]))
    if reused := len(sampler.store.read_elsewhere):
        log.info(
            "%d images keep the text that another release or device read: see --reread.", reused
        )
    samples = _split(samples, gate_encoder, settings.seed) if samples else []

    if has_gate_data:
        rows = [s for s in samples if s.example.meme is not None]
        rows += thumbnails([s for s in rows if s.example.split == "train"], gate_encoder, sampler)
        gate = fit_gate(rows, gate_encoder, settings, progress)
    elif base:
        gate = Fitted(base.manifest.gate, _kept(base, files.GATE))

    memes = [s for s in samples if _is_labelled_meme(s.example) and s.example.split != "test"]
    if has_memes:
        if meme_encoder is not gate_encoder:
            memes = sampler.encode("Encoding memes", [s.example for s in memes], [meme_encoder])
        training, validation = split_memes(memes)
        keywords = keywords_for(training, meme_encoder, settings, sampler)
        memetag = fit_memetag(training, validation, keywords, meme_encoder, settings, progress)
    elif base:
        memetag = Fitted(base.manifest.memetag, _kept(base, files.MEMETAG))

    text = None
    if texts:
        texts = with_splits(texts, [(e.text or "").casefold() for e in texts], settings.seed)
        # The text model reads posters, charts and receipts too, so it must have seen some.
        others = (s for s in samples if s.example.meme is False and s.example.split == "train")
        jokes = _as_harmless_texts(s for s in memes if s.example.harmful is False)
        text = fit_text(texts + _as_harmless_texts(others), jokes, settings, runtime, progress)
    elif base and base.manifest.hate_speech:
        kept = _kept(base, files.HATE_SPEECH, files.HATE_SPEECH_TOKENIZER)
        text = Fitted(base.manifest.hate_speech, kept)

    manifest = Manifest(
        name=out.resolve().name,
        gate=gate.part,
        memetag=memetag.part,
        hate_speech=text.part if text else None,
        review_threshold=base.manifest.review_threshold if base else 1,
        false_positive_rate=base.manifest.false_positive_rate if base else 0,
    )
    bundle = Bundle.of(manifest, gate.files | memetag.files | (text.files if text else {}))
    if has_memes:
        bundle = _with_threshold(bundle, memes, runtime, settings, progress)
    bundle.save(out, model_card(bundle, base))
    return bundle


def _is_labelled_meme(example: Example) -> bool:
    return example.meme is not False and (example.harmful is not None or bool(example.tasks))


def _encoders(
    base: Bundle | None, settings: TrainSettings, new_gate: bool, new_memetag: bool
) -> tuple[str, str]:
    """A part that is kept keeps its encoder."""
    gate = base.manifest.gate.encoder if base else settings.encoder or DEFAULT_ENCODER
    memetag = base.manifest.memetag.encoder if base else DEFAULT_ENCODER
    for flag, wanted, current, retrained in (
        ("--gate-encoder", settings.gate_encoder, gate, new_gate),
        ("--encoder", settings.encoder, memetag, new_memetag),
    ):
        if wanted and not retrained and as_pretrained(wanted) != as_pretrained(current):
            raise DataError(f"{flag} changes a part that there is no data to train: add its data.")
    return (
        as_pretrained(settings.gate_encoder or gate) if new_gate else gate,
        as_pretrained(settings.encoder or memetag) if new_memetag else memetag,
    )


def _kept(base: Bundle, *names: str) -> dict[str, bytes]:
    log.info("Keeping %s from %s.", names[0], base.name)
    return {name: base.files[name] for name in names}


def _with_text(samples: Sequence[Sample]) -> list[Sample]:
    kept = [sample for sample in samples if sample.features.frames]
    if len(kept) < len(samples):
        log.info("%d images have no text, so no model sees them.", len(samples) - len(kept))
    return kept


def _split(samples: Sequence[Sample], encoder: Encoder, seed: int) -> list[Sample]:
    groups = near_copies([sample.embedding(encoder) for sample in samples])
    examples = with_splits([sample.example for sample in samples], groups, seed)
    leaked = {samples[i].sha256: (examples[i], copy) for i, copy in leaks(examples, groups).items()}
    if leaked:
        log.warning("%d validation or test images have a near-copy in training:", len(leaked))
    for rank, (example, copy) in enumerate(leaked.values()):
        level = logging.WARNING if rank < _LEAKS_SHOWN else logging.DEBUG
        log.log(level, "  %s is like %s", example.where, copy.where)
    return [replace(s, example=e) for s, e in zip(samples, examples, strict=True)]


def _as_harmless_texts(samples: Iterable[Sample]) -> list[Example]:
    return [
        replace(sample.example, image=None, text=sample.features.text, harmful=False)
        for sample in samples
        if not sample.example.harmful
    ]


def _with_threshold(
    bundle: Bundle,
    memes: Sequence[Sample],
    runtime: Runtime,
    settings: TrainSettings,
    progress: Progress,
) -> Bundle:
    """The lowest threshold that flags at most the stated share of harmless validation memes."""
    harmless = [s for s in memes if s.example.split == "val" and s.example.harmful is False]
    pipeline = Pipeline(bundle, runtime, Policy(review={}, block={}))
    risks = sorted(found.risk or 0.0 for found in assess(pipeline, harmless, progress))
    highest_allowed = risks[-1 - int(settings.false_positive_rate * len(risks))]
    chosen = {
        "review_threshold": min(1.0, round(highest_allowed + 1e-6, 6)),
        "false_positive_rate": settings.false_positive_rate,
    }
    return replace(bundle, manifest=bundle.manifest.model_copy(update=chosen))
