"""From data sets to a bundle, in one run."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from memetag.models.bundles.bundle import Bundle, check_destination
from memetag.models.detectors.paired import PairEncoders
from memetag.models.encoders.clip import Clip, as_pretrained
from memetag.models.errors import DataError
from memetag.models.pipeline import Pipeline
from memetag.models.runtime.device import Runtime
from memetag.models.settings import ModelSettings
from memetag.models.verdict import Judge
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
from memetag.trainer.fit.thresholds import with_thresholds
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
    sampler = Sampler.load(runtime, progress)
    gate_encoder, meme_encoder = (
        Clip.load(name, runtime) for name in _encoders(base, settings, has_gate_data, has_memes)
    )
    samples = _with_text(sampler.encode("Reading images", images, _both(gate_encoder)))
    samples = _split(samples, gate_encoder, settings.seed) if samples else []

    fitted: list[Fitted] = []
    if has_gate_data:
        rows = [s for s in samples if s.example.meme is not None]
        rows += thumbnails([s for s in rows if s.example.split == "train"], gate_encoder, sampler)
        fitted.append(fit_gate(rows, gate_encoder, settings, progress))

    memes = [s for s in samples if _is_labelled_meme(s.example) and s.example.split != "test"]
    if has_memes:
        if meme_encoder is not gate_encoder:
            memes = sampler.encode(
                "Encoding memes", [s.example for s in memes], _both(meme_encoder)
            )
        training, validation = split_memes(memes)
        keywords = keywords_for(training, meme_encoder, settings, sampler)
        fitted.append(fit_memetag(training, validation, keywords, meme_encoder, settings, progress))

    if texts:
        texts = with_splits(texts, [(e.text or "").casefold() for e in texts], settings.seed)
        # The text model reads posters, charts and receipts too, so it must have seen some.
        others = (s for s in samples if s.example.meme is False and s.example.split == "train")
        jokes = _as_harmless_texts(s for s in memes if s.example.harmful is False)
        fitted.append(
            fit_text(texts + _as_harmless_texts(others), jokes, settings, runtime, progress)
        )

    bundle = _assembled(out.resolve().name, fitted, base)
    pipeline = Pipeline(bundle, runtime, Judge.of(bundle, ModelSettings.model_construct()))
    harmless = [s for s in memes if s.example.split == "val" and s.example.harmful is False]
    found = assess(pipeline, harmless, progress) or [
        pipeline.assess_words(e.text or "") for e in texts if e.split == "val" and not e.harmful
    ]
    new = [score for each in fitted for score in each.spec.scores]
    bundle = with_thresholds(bundle, new, found, settings.false_positive_rate)
    bundle.save(out, model_card(bundle, base))
    return bundle


def _is_labelled_meme(example: Example) -> bool:
    return example.meme is not False and (example.harmful is not None or bool(example.tasks))


def _encoders(
    base: Bundle | None, settings: TrainSettings, new_gate: bool, new_memetag: bool
) -> tuple[str, str]:
    """A part that is kept keeps its encoder."""
    kept = {s.kind: str(s.options.get("encoder")) for s in base.manifest.detectors} if base else {}
    gate = kept.get("gate", settings.encoder or DEFAULT_ENCODER)
    memetag = kept.get("memetag", DEFAULT_ENCODER)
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


def _both(clip: Clip) -> PairEncoders:
    return PairEncoders(clip.picture, clip.text)


def _assembled(name: str, fitted: Sequence[Fitted], base: Bundle | None) -> Bundle:
    """The new detectors, and those of `base` that they do not replace."""
    specs = {spec.name: spec for spec in base.manifest.detectors} if base else {}
    files = dict(base.files) if base else {}
    for each in fitted:
        specs[each.spec.name] = each.spec
        files |= each.files
    return Bundle.of(name, list(specs.values()), files)


def _with_text(samples: Sequence[Sample]) -> list[Sample]:
    kept = [sample for sample in samples if sample.features.with_words]
    if len(kept) < len(samples):
        log.info("%d images have no text, so no model sees them.", len(samples) - len(kept))
    return kept


def _split(samples: Sequence[Sample], encoder: Clip, seed: int) -> list[Sample]:
    groups = near_copies([sample.pair(_both(encoder)) for sample in samples])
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
