"""Training the text model, and the detector that reads its vectors."""

import hashlib
import logging
import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from sklearn.metrics import roc_auc_score
from tokenizers import Tokenizer
from torch import Tensor, nn

from memetag.models.budget import Budget
from memetag.models.bundles.manifest import DetectorSpec, Score
from memetag.models.detectors.memetag import HARMFUL
from memetag.models.detectors.text import TextDetector
from memetag.models.encoders.language import Languages
from memetag.models.encoders.passages import Passages
from memetag.models.encoders.text_model import TOKENIZER, WEIGHTS, TextModelSpec, fetch
from memetag.models.errors import SetupError
from memetag.models.runtime import int8
from memetag.models.runtime.device import Runtime, fingerprint
from memetag.trainer.data.examples import CATEGORIES, Example
from memetag.trainer.data.samples import Progress, words_as_frame
from memetag.trainer.fit.fitting import Fitted, by_source, calibrated, of_split, require_both
from memetag.trainer.fit.memory import memory_of
from memetag.trainer.fit.networks import serialise
from memetag.trainer.fit.tuning import Labelled, TextClassifier, batches_of, tune
from memetag.trainer.settings import TrainSettings

log = logging.getLogger(__name__)

_HEAD = "text.safetensors"
_WINDOW = 64  # tokens: a few sentences
_RATE_AFTER_WARM_UP = 0.6
_ROWS_REMEMBERED = 3000
# A language counts as checked with this many validation rows of each class, and this AUROC.
_ROWS_TO_CHECK, _GOOD_ENOUGH = 12, 0.85


def text_labels(example: Example) -> dict[str, float]:
    """A text that is labelled only as harmful or not trains `hate_speech`."""
    own = {name: label for name, label in example.scores.items() if name != HARMFUL}
    return own or ({} if example.harmful is None else {"hate_speech": float(example.harmful)})


def fit_text(
    examples: Sequence[Example],
    warm_up: Sequence[Sequence[Example]],
    settings: TrainSettings,
    runtime: Runtime,
    progress: Progress,
) -> Fitted:
    train, val = of_split(examples, "train"), of_split(examples, "val")
    names = _scores_in(train, val)
    model, spec, layers = _tuned(train, warm_up, names, settings, runtime, progress)
    files = {_HEAD: serialise(model.head.state_dict(), torch.float32), spec.layers: layers}
    draft = DetectorSpec(
        name="text",
        kind=TextDetector.kind,
        needs="words",
        scores=dict.fromkeys(names, Score(threshold=1)),
        files=list(files),
        options=TextDetector.Options(text_model=spec, languages=[]).model_dump(),
        about=f"{settings.text_model}, fine-tuned",
        trained_on=by_source(chain(*warm_up, train)),
    )

    # The calibration is of the network as it is served, in 8 bits.
    detector = TextDetector(draft, files, runtime)
    remembered = random.Random(settings.seed).sample(train, min(len(train), _ROWS_REMEMBERED))
    frames = []
    with progress("Calibrating the text model", len(val) + len(remembered)) as advance:
        for example in [*val, *remembered]:
            frames.append(words_as_frame(example.text or "", detector.encoders))
            advance()
    margins = [detector.detect([frame], Budget())[0].margins for frame in frames[: len(val)]]
    scores = {}
    for name in names:
        known = [(m[name], y) for m, e in zip(margins, val, strict=True) for y in _vote(e, name)]
        scores[name] = calibrated(*zip(*known, strict=True))
    languages = _checked_languages(val, [max(found.values()) for found in margins], runtime)
    options = TextDetector.Options(text_model=spec, languages=languages).model_dump()
    summaries = [detector.summary(frame) for frame in frames[len(val) :]]
    memory = memory_of(summaries, [bool(example.harmful) for example in remembered])
    return Fitted.of(draft.model_copy(update={"scores": scores, "options": options}), files, memory)


def _vote(example: Example, score: str) -> list[bool]:
    """Empty if the label is unknown, or is no clear yes or no."""
    label = text_labels(example).get(score)
    return [bool(label)] if label in (0, 1) else []


def _scores_in(train: Sequence[Example], val: Sequence[Example]) -> list[str]:
    """Those that some training row is an example of."""
    labels = [text_labels(example) for example in train]
    names = dict.fromkeys([*CATEGORIES["none"][1], *(name for found in labels for name in found)])
    present = [name for name in names if any(found.get(name) == 1 for found in labels)]
    for name in present or ["hate_speech"]:
        require_both(name, *([y for e in rows for y in _vote(e, name)] for rows in (train, val)))
    return present


def _checked_languages(
    val: Sequence[Example], margins: Sequence[float], runtime: Runtime
) -> list[str]:
    """The commonest one, and those in which the model tells harm from the rest."""
    languages, rows = Languages(runtime), defaultdict(list)
    for example, margin in zip(val, margins, strict=True):
        if example.harmful is not None and (language := languages.of(example.text or "")):
            rows[language].append((example.harmful, margin))
    checked = set(sorted(rows, key=lambda language: len(rows[language]))[-1:])
    for language, found in sorted(rows.items()):
        counts = Counter(harmful for harmful, _ in found)
        if min(counts[True], counts[False]) >= _ROWS_TO_CHECK:
            auroc = roc_auc_score(*zip(*found, strict=True))
            log.info("The text model has AUROC %.3f on %d rows in %s.", auroc, len(found), language)
            checked |= {language} if auroc >= _GOOD_ENOUGH else set()
    return sorted(checked)


def _tuned(
    train: Sequence[Example],
    warm_up: Sequence[Sequence[Example]],
    names: Sequence[str],
    settings: TrainSettings,
    runtime: Runtime,
    progress: Progress,
) -> tuple[TextClassifier, TextModelSpec, bytes]:
    base = settings.text_model
    base = str(Path(base).resolve()) if Path(base).is_dir() else base
    (_, weights_sha256), (tokenizer, tokenizer_sha256) = (
        fetch(base, n) for n in (WEIGHTS, TOKENIZER)
    )
    transformer = _transformer(base)
    torch.manual_seed(settings.seed)
    model = TextClassifier(transformer, len(names)).to(runtime.device)
    passages = Passages(Tokenizer.from_file(str(tokenizer)), _WINDOW)

    stages: list[tuple[list[Labelled], Path, float]] = []
    run = f"{base} {weights_sha256}" if Path(base).is_dir() else base
    rate = settings.text_learning_rate
    for examples in [*warm_up, list(train) * settings.text_epochs]:
        rows = [(e.text or "", tuple(map(text_labels(e).get, names))) for e in examples]
        run = fingerprint(run, rate, settings.seed, rows)
        checkpoint = runtime.cache_dir / "checkpoints" / f"text-{run}.safetensors"
        if checkpoint.exists():  # then the stages before it are over
            stages.clear()
        stages.append((rows, checkpoint, rate))
        rate *= _RATE_AFTER_WARM_UP
    for rows, checkpoint, rate in stages:
        batches = batches_of(rows, lambda t: [w.ids for w in passages.windows(t)], settings.seed)
        tune(model, batches, checkpoint, rate, progress)

    layers = _exported(model.cpu().eval().transformer)
    spec = TextModelSpec(
        base=base,
        weights_sha256=weights_sha256,
        tokenizer_sha256=tokenizer_sha256,
        # By content, since a gate or a MemeTAG that is kept needs the layers that it learnt on.
        layers=f"text-{hashlib.sha256(layers).hexdigest()[:8]}.onnx",
        window=_WINDOW,
    )
    return model, spec, layers


def _transformer(name: str) -> Any:
    from transformers import AutoModel
    from transformers.utils import logging as transformers_logging

    transformers_logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        return AutoModel.from_pretrained(name, use_safetensors=True, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot load --text-model {name}: {error}") from error


class _Layers(nn.Module):
    def __init__(self, transformer: Any) -> None:
        super().__init__()
        self.transformer = transformer

    def forward(self, embeddings: Tensor) -> Tensor:  # (1, tokens, width) -> (1, width)
        states: Tensor = self.transformer(inputs_embeds=embeddings).last_hidden_state
        return states.mean(dim=1)


def _exported(transformer: Any) -> bytes:
    example = transformer.get_input_embeddings().weight[None, :8].detach().clone()
    graph = int8.export(_Layers(transformer).eval(), example, _WINDOW)
    with TemporaryDirectory() as scratch:
        file = Path(scratch, "layers.onnx")
        int8.quantise(graph, list(int8.products(graph)), file)
        return file.read_bytes()
