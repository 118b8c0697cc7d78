"""From data sets to a bundle, in one run. Start at `train`."""

import logging
from collections.abc import Sequence
from pathlib import Path

from memetag.models.bundles.bundle import Bundle, check_destination
from memetag.models.detectors import load_detector
from memetag.models.errors import DataError
from memetag.models.proof import proven_runtime
from memetag.trainer.afresh import Afresh, Ordinary
from memetag.trainer.data.datasets import read_datasets
from memetag.trainer.data.examples import Example
from memetag.trainer.data.samples import Progress, Sampler, with_words, words_as_frame
from memetag.trainer.evaluate.card import model_card
from memetag.trainer.evaluate.evaluation import judge_examples
from memetag.trainer.evaluate.posts import training_rows
from memetag.trainer.fit.fitting import Fitted
from memetag.trainer.fit.refresh import refreshed
from memetag.trainer.fit.thresholds import with_caption_calibrations, with_thresholds
from memetag.trainer.settings import FALSE_POSITIVE_RATE, TrainSettings

log = logging.getLogger(__name__)


def train(
    data: Sequence[Path],
    out: Path,
    base: Bundle | None,
    settings: TrainSettings,
    progress: Progress,
    image_folders: Sequence[Path] = (),
) -> Bundle:
    """Refresh `base`, or train each detector that there is data for and keep its others."""
    check_destination(out)
    examples = read_datasets(data, image_folders)
    sources = settings.ordinary_sources
    _check_sources("--ordinary", sources, "rows", examples)
    texts = [example for example in examples if example.split == "val" and not example.image]
    _check_sources("--typed", settings.typed_sources, "validation texts", texts)
    sampler = Sampler.load(proven_runtime(settings, base), progress)
    examples = training_rows(examples, base, sampler)
    rate = settings.false_positive_rate
    if base and not settings.trains_afresh:
        fitted, ordinary = _refresh(base, examples, settings, sampler)
    else:
        fitted, ordinary = Afresh(base, settings, sampler).fit(examples)
        rate = rate or FALSE_POSITIVE_RATE
    bundle = _assembled(out.resolve().name, fitted, base)
    new = {score for each in fitted for score in each.spec.scores} & bundle.manifest.scores.keys()
    if rate and new:
        bundle = with_thresholds(bundle, new, _scores_of(ordinary, sources, bundle, sampler), rate)
    if typed := [e for e in texts if e.source in settings.typed_sources and e.harmful is False]:
        pipeline = sampler.pipeline(bundle)
        found = [pipeline.assess_words(example.text or "").scores for example in typed]
        bundle = with_caption_calibrations(bundle, found, rate or FALSE_POSITIVE_RATE)
    bundle.save(out, model_card(bundle, base))
    return bundle


def _check_sources(flag: str, sources: set[str], rows: str, examples: Sequence[Example]) -> None:
    """Before the hours of training, at whose end they are used."""
    known = {example.source for example in examples if example.harmful is False}
    if unknown := sources - known:
        raise DataError(
            f"{flag} names {', '.join(sorted(unknown))}, but the sources with harmless {rows} "
            f"are: {', '.join(sorted(known)) or 'none'}."
        )


def _refresh(
    base: Bundle, examples: Sequence[Example], settings: TrainSettings, sampler: Sampler
) -> tuple[list[Fitted], Ordinary]:
    if unused := settings.only_for_afresh:
        log.warning("A refresh does not use %s: add --afresh to train anew.", ", ".join(unused))
    specs = [spec for spec in base.manifest.detectors if spec.needs != "picture"]
    detectors = [load_detector(spec, base.files, sampler.runtime) for spec in specs]
    encoders = list(dict.fromkeys(e for detector in detectors for e in detector.encoders))
    new = [example for example in examples if example.split in (None, "train")]
    images = sampler.encode("Reading images", [e for e in new if e.image], encoders)
    rows = [(sample.example, sample.frame) for sample in with_words(images)]
    texts = [example for example in new if not example.image]
    with sampler.progress("Encoding texts", len(texts)) as advance:
        for example in texts:
            rows.append((example, words_as_frame(example.text or "", encoders)))
            advance()
    if not (fitted := refreshed(base, detectors, rows)):
        raise DataError(
            f"No training row has words and a label that {base.name} can learn from: "
            "add some, or train anew with --afresh."
        )
    harmless = [e for e in examples if e.harmful is False and e.meme is not False]
    unseen = [e for e in harmless if e.split == "val"]
    return fitted, [(example, {}) for example in unseen or harmless]


def _scores_of(
    ordinary: Ordinary, sources: set[str], bundle: Bundle, sampler: Sampler
) -> list[dict[str, float]]:
    known = {e.where: (e, found) for e, found in ordinary if not sources or e.source in sources}
    if not known:
        have = ", ".join(sorted({example.source for example, _ in ordinary})) or "no source"
        raise DataError(f"Thresholds need harmless rows, which {have} has: check --ordinary.")
    pipeline = sampler.pipeline(bundle)
    rows = judge_examples([e for e, _ in known.values()], pipeline, sampler.progress)
    return [row.assessment.scores | known[row.example.where][1] for row in rows]


def _assembled(name: str, fitted: Sequence[Fitted], base: Bundle | None) -> Bundle:
    """The new detectors, and those of `base` whose scores they do not replace."""
    specs = list(base.manifest.detectors) if base else []
    files = dict(base.files) if base else {}
    for each in fitted:
        new = each.spec
        replaced = [s for s in specs if s.name == new.name or s.scores.keys() & new.scores.keys()]
        if lost := [score for s in replaced for score in s.scores if score not in new.scores]:
            log.warning(
                "The data has no labels for %s: the new bundle lacks them.", ", ".join(lost)
            )
        specs = [spec for spec in specs if spec not in replaced] + [new]
        files |= each.files
    ordinary = base.manifest.ordinary if base else ()
    return Bundle.of(name, sorted(specs, key=lambda spec: spec.name), files, ordinary)
