"""Fine-tuning the small transformer behind `hate_speech`."""

import logging
import random
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import safetensors.torch
import torch
from tokenizers import Tokenizer, normalizers
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from memetag.models.bundles.manifest import DetectorSpec
from memetag.models.detectors.onnx import OnnxText
from memetag.models.encoders.tokens import Windows
from memetag.models.errors import SetupError
from memetag.models.runtime import int8
from memetag.models.runtime.device import Runtime, fingerprint
from memetag.models.runtime.network import CpuNetwork
from memetag.trainer.data.examples import Example
from memetag.trainer.data.samples import Progress
from memetag.trainer.fit.fitting import Fitted, by_source, calibrated, of_split, require_both
from memetag.trainer.fit.noise import as_if_read
from memetag.trainer.settings import TrainSettings

log = logging.getLogger(__name__)

HATE_SPEECH, HATE_SPEECH_TOKENIZER = "hate_speech.onnx", "hate_speech.tokenizer.json"
_WINDOW = 56  # tokens: a few sentences, so that filler cannot drown one of them
_BATCH = 32
_SORTED_TOGETHER = 50 * _BATCH  # batches of similar length waste little on padding
_WITH_FILLER = 0.06
_LAST_STAGE_RATE = 0.2
_CHECKPOINT_SECONDS = 120

_Row = tuple[Tensor, bool]


class TextClassifier(nn.Module):
    def __init__(self, transformer: Any) -> None:
        super().__init__()
        self.transformer = transformer
        self.head = nn.Linear(transformer.config.hidden_size, 1)

    def forward(self, ids: Tensor, mask: Tensor | None = None) -> Tensor:  # -> (batch,)
        states = self.transformer(input_ids=ids, attention_mask=mask).last_hidden_state
        logits: Tensor = self.head(states)[..., 0]
        return logits.mean(dim=1) if mask is None else (logits * mask).sum(dim=1) / mask.sum(dim=1)


def fit_text(
    examples: Sequence[Example],
    memes: Sequence[Example],
    settings: TrainSettings,
    runtime: Runtime,
    progress: Progress,
) -> Fitted:
    """`memes` are the words of harmless memes. They come last, so new ones cost only minutes."""
    train, val = of_split(examples, "train"), of_split(examples, "val")
    require_both("hateful", (e.harmful for e in train), (e.harmful for e in val))
    torch.manual_seed(settings.seed)
    model, tokenizer = _load(settings.text_model)
    files = {HATE_SPEECH_TOKENIZER: tokenizer.to_str().encode()}
    stages = [(train, settings.text_epochs, settings.text_learning_rate)]
    if harmless := of_split(memes, "train"):
        # From the corpora alone, it takes a joke that names a country or a crowd for hate.
        reminders = random.Random(settings.seed).sample(train, min(len(train), len(harmless)))
        stages.append((harmless + reminders, 1, _LAST_STAGE_RATE * settings.text_learning_rate))
    run = settings.text_model
    for rows, epochs, rate in stages:
        batches = _batches(rows, Windows(tokenizer, _WINDOW), epochs, settings.seed)
        tokens = [(ids.tolist(), label) for batch in batches for ids, label in batch]
        run = fingerprint(run, rate, settings.seed, tokens)
        checkpoint = runtime.cache_dir / "checkpoints" / f"text-{run}.safetensors"
        _tune(model.to(runtime.device), batches, checkpoint, rate, progress)
    train, val = train + harmless, val + of_split(memes, "val")
    files[HATE_SPEECH] = _exported(model.cpu().eval())

    # The calibration is of the network as it is served, in 8 bits.
    served, windows = CpuNetwork(files[HATE_SPEECH]), Windows(tokenizer, _WINDOW)
    margins = []
    with progress("Calibrating the text model", len(val)) as advance:
        for example in val:
            margins.append(float(max(served(windows(example.text or "")))))
            advance()
    spec = DetectorSpec(
        name="hate_speech",
        kind=OnnxText.kind,
        needs="words",
        scores={"hate_speech": calibrated(margins, [example.harmful for example in val])},
        files=[HATE_SPEECH, HATE_SPEECH_TOKENIZER],
        options={"window": _WINDOW},
        about=f"{settings.text_model}, fine-tuned",
        trained_on=by_source(train),
    )
    return Fitted(spec, files)


def _load(name: str) -> tuple[TextClassifier, Tokenizer]:
    from transformers import AutoModel, AutoTokenizer
    from transformers.utils import logging as transformers_logging

    transformers_logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        transformer = AutoModel.from_pretrained(name, use_safetensors=True, dtype=torch.float32)
        tokenizer: Tokenizer = AutoTokenizer.from_pretrained(name).backend_tokenizer
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot load --text-model {name}: {error}") from error
    # Memes are in capitals and broken into lines, and neither means anything.
    steps = [normalizers.Lowercase(), normalizers.Replace("\n", " "), tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence([step for step in steps if step])
    # Frozen, the words that the corpora lack stay in step with those that they have.
    transformer.get_input_embeddings().requires_grad_(False)
    return TextClassifier(transformer), tokenizer


def _batches(
    examples: Sequence[Example], windows: Windows, epochs: int, seed: int
) -> list[list[_Row]]:
    rng = random.Random(seed)
    filler = [e.text or "" for e in examples if not e.harmful]
    batches = []
    for _ in range(epochs):
        rows = []
        for example in rng.sample(examples, len(examples)):
            text = as_if_read(example.text or "", rng)
            if rng.random() < _WITH_FILLER:
                padded = " ".join(rng.sample([text, rng.choice(filler)], 2))
                text = padded if len(windows(padded)) == 1 else text
            pieces = windows(text)
            # Any window of a harmless text is harmless. Which one of a hateful text is, is unknown.
            if len(pieces) == 1 or not example.harmful:
                rows.append((torch.from_numpy(rng.choice(pieces)), bool(example.harmful)))
        epoch = []
        for start in range(0, len(rows), _SORTED_TOGETHER):
            ordered = sorted(rows[start : start + _SORTED_TOGETHER], key=lambda row: len(row[0]))
            epoch += [ordered[i : i + _BATCH] for i in range(0, len(ordered), _BATCH)]
        batches += rng.sample(epoch, len(epoch))
    return batches


def _tune(
    model: TextClassifier,
    batches: list[list[_Row]],
    checkpoint: Path,
    rate: float,
    progress: Progress,
) -> None:
    """In eval mode: over so few epochs dropout only costs time, and a resumed run is exact."""
    device = model.head.weight.device
    adam = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    first = _restore(checkpoint, model, adam) if checkpoint.exists() else 0
    saved = time.monotonic()
    model.eval()
    with progress("Text model", len(batches)) as advance:
        advance(first)
        for step in range(first, len(batches)):
            done = (step + 1) / (len(batches) + 1)
            adam.param_groups[0]["lr"] = rate * min(20 * done, 1 - done)
            texts, labels = zip(*batches[step], strict=True)
            ids = pad_sequence(list(texts), batch_first=True).to(device)
            mask = pad_sequence([torch.ones_like(t) for t in texts], batch_first=True).to(device)
            truth = torch.tensor(labels, dtype=torch.float32, device=device)
            loss = functional.binary_cross_entropy_with_logits(model(ids, mask), truth)
            adam.zero_grad()
            torch.autograd.backward(loss)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            adam.step()
            advance()
            if step == len(batches) - 1 or time.monotonic() - saved > _CHECKPOINT_SECONDS:
                _save(checkpoint, model, adam, step + 1)
                saved = time.monotonic()


def _save(file: Path, model: nn.Module, adam: torch.optim.Optimizer, step: int) -> None:
    tensors = {f"model/{name}": value for name, value in model.state_dict().items()}
    for index, moments in adam.state_dict()["state"].items():
        tensors |= {f"adam/{index}/{name}": value for name, value in moments.items()}
    file.parent.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file({"step": torch.tensor(step), **tensors}, file.with_suffix(".part"))
    file.with_suffix(".part").replace(file)


def _restore(file: Path, model: nn.Module, adam: torch.optim.Optimizer) -> int:
    tensors = safetensors.torch.load_file(file)
    model.load_state_dict({name: tensors[f"model/{name}"] for name in model.state_dict()})
    state = adam.state_dict()
    for key, value in tensors.items():
        if key.startswith("adam/"):
            _, index, name = key.split("/")
            state["state"].setdefault(int(index), {})[name] = value
    adam.load_state_dict(state)
    log.info("The text model resumes from %s.", file)
    return int(tensors["step"])


def _exported(model: TextClassifier) -> bytes:
    graph = int8.export(model, torch.arange(10, 18)[None], _WINDOW)
    large = {weight.name for weight in graph.graph.initializer if len(weight.dims) == 2}
    tables = [n.name for n in graph.graph.node if n.op_type == "Gather" and n.input[0] in large]
    with TemporaryDirectory() as scratch:
        file = Path(scratch, HATE_SPEECH)
        int8.quantise(graph, [*int8.products(graph), *tables], file)
        return file.read_bytes()
