"""Training anew: the text model, then the gate and MemeTAG on its vectors."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from memetag.models.bundles.bundle import Bundle
from memetag.models.detectors.memetag import HARMFUL
from memetag.models.detectors.text import TextDetector
from memetag.models.encoders.clip import Clip, as_pretrained
from memetag.models.encoders.encoder import PictureEncoder
from memetag.models.encoders.text_model import TextModel
from memetag.models.errors import DataError
from memetag.trainer.data.datasets import read_split
from memetag.trainer.data.examples import Example
from memetag.trainer.data.samples import Sample, Sampler, with_words
from memetag.trainer.data.splits import leaks, near_copies, with_splits
from memetag.trainer.fit.fitting import Fitted, Inputs
from memetag.trainer.fit.gate import fit_gate, thumbnails
from memetag.trainer.fit.keywords import keywords_for
from memetag.trainer.fit.memetag import fit_memetag, split_memes
from memetag.trainer.fit.text import fit_text, text_labels
from memetag.trainer.settings import DEFAULT_ENCODER, TrainSettings

log = logging.getLogger(__name__)

_LEAKS_SHOWN = 10

# Harmless rows to set thresholds on, each with any scores that a model blind to it gave.
Ordinary = list[tuple[Example, dict[str, float]]]


@dataclass(frozen=True)
class Afresh:
    """Trains each detector that there is data for. `base` must have the others."""

    base: Bundle | None
    settings: TrainSettings
    sampler: Sampler

    def fit(self, examples: Sequence[Example]) -> tuple[list[Fitted], Ordinary]:
        settings, progress = self.settings, self.sampler.progress
        images = [e for e in examples if e.image]
        if not any(e.meme for e in images):  # then those with a harm label are the gate's memes
            images = [replace(e, meme=True) if _is_labelled_meme(e) else e for e in images]
        texts = [e for e in examples if not e.image and text_labels(e)]
        new_gate, new_memetag = (
            any(e.meme is False for e in images),
            any(map(_is_labelled_meme, images)),
        )
        if not self.base and not (new_gate and new_memetag):
            lacking = "memes labelled harmful or not" if new_gate else "non-memes for the gate"
            raise DataError(
                f"The data has no {lacking}: add some, or keep that part: --from default."
            )
        if not (new_gate or new_memetag or texts):
            raise DataError(
                "The data has no harm labels and no non-memes: there is nothing to train."
            )
        gate_clip, meme_clip = (
            self._clip(kind, new) for kind, new in (("gate", new_gate), ("memetag", new_memetag))
        )
        # Before the text model's hours, so that a fault in the images shows at once.
        samples = with_words(self.sampler.encode("Reading images", images, [gate_clip.picture]))
        samples = _split(samples, gate_clip.picture, settings.seed) if samples else []
        memes = [s for s in samples if _is_labelled_meme(s.example) and s.example.split != "test"]
        training, validation = split_memes(memes) if new_memetag else ([], [])

        fitted: list[Fitted] = []
        ordinary: Ordinary = []
        if texts:
            splits = {example.split for example in texts}
            if None in splits or "val" not in splits:
                copies = [(example.text or "").casefold() for example in texts]
                texts = with_splits(texts, copies, settings.seed)
            warm_up = [read_split([file], "train", []) for file in settings.warm_up]
            fitted.append(fit_text(texts, warm_up, settings, self.sampler.runtime, progress))
            ordinary = [(e, {}) for e in texts if e.split == "val" and e.harmful is False]

        if new_gate:
            inputs = self._inputs(gate_clip, fitted)
            rows = [s for s in samples if s.example.meme is not None and s.example.split != "test"]
            rows = self._encoded(rows, inputs)
            rows += thumbnails(
                [s for s in rows if s.example.split == "train"], inputs, self.sampler
            )
            fitted.append(fit_gate(rows, inputs, settings, progress))

        if new_memetag:
            inputs = self._inputs(meme_clip, fitted)
            training, validation = (self._encoded(rows, inputs) for rows in (training, validation))
            keywords = keywords_for(training, meme_clip, settings, self.sampler)
            memetag, scores = fit_memetag(
                training, validation, keywords, inputs, settings, progress
            )
            fitted.append(memetag)
            ordinary = [
                (sample.example, {HARMFUL: score})
                for sample, score in zip([*training, *validation], scores, strict=True)
                if sample.example.harmful is False
            ]
        return fitted, ordinary

    def _clip(self, kind: str, retrained: bool) -> Clip:
        """A detector that is kept keeps its encoder."""
        settings = self.settings
        specs = self.base.manifest.detectors if self.base else []
        default = (settings.encoder if kind == "gate" else None) or DEFAULT_ENCODER
        current = next((str(s.options["encoder"]) for s in specs if s.kind == kind), default)
        flag, wanted = (
            ("--gate-encoder", settings.gate_encoder)
            if kind == "gate"
            else ("--encoder", settings.encoder)
        )
        if wanted and not retrained and as_pretrained(wanted) != as_pretrained(current):
            raise DataError(f"{flag} changes a part that there is no data to train: add its data.")
        name = as_pretrained(wanted or current) if retrained else current
        return Clip.load(name, self.sampler.runtime)

    def _inputs(self, clip: Clip, fitted: Sequence[Fitted]) -> Inputs:
        """The words go through the new text model, or else the base's, or else CLIP."""
        found = [(each.spec, each.files) for each in fitted]
        found += [(s, self.base.files) for s in self.base.manifest.detectors] if self.base else []
        for spec, files in found if self.settings.words_from == "text-model" else ():
            if spec.kind == TextDetector.kind:
                own = TextDetector.Options.model_validate(spec.options).text_model
                model = TextModel.load(own, files, self.sampler.runtime)
                return Inputs(clip, model, {own.layers: files[own.layers]})
        return Inputs(clip)

    def _encoded(self, samples: Sequence[Sample], inputs: Inputs) -> list[Sample]:
        return self.sampler.encode("Encoding", [s.example for s in samples], inputs.encoders)


def _is_labelled_meme(example: Example) -> bool:
    labelled = example.harmful is not None or HARMFUL in example.scores or bool(example.tasks)
    return example.meme is not False and labelled


def _split(samples: Sequence[Sample], encoder: PictureEncoder, seed: int) -> list[Sample]:
    groups = near_copies(samples, encoder)
    examples = with_splits([sample.example for sample in samples], groups, seed)
    leaked = {samples[i].sha256: (examples[i], copy) for i, copy in leaks(examples, groups).items()}
    if leaked:
        log.warning("%d validation or test images have a near-copy in training:", len(leaked))
    for rank, (example, copy) in enumerate(leaked.values()):
        level = logging.WARNING if rank < _LEAKS_SHOWN else logging.DEBUG
        log.log(level, "  %s is like %s", example.where, copy.where)
    return [replace(s, example=e) for s, e in zip(samples, examples, strict=True)]
