"""Fine-tuning a transformer on texts, in stages that resume where they were stopped."""

import logging
import math
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from memetag.models.runtime.network import Array
from memetag.trainer.data.samples import Progress
from memetag.trainer.fit.noise import as_if_read

log = logging.getLogger(__name__)

_BATCH = 48
_SORTED_TOGETHER = 50 * _BATCH  # batches of similar length waste little on padding
_WITH_FILLER = 0.05
_FROZEN_LAYERS = 0.25  # the lowest ones, which keep the languages in step with each other
_LAYER_DECAY = 0.92  # each layer learns at this share of the rate of the one above
_CHECKPOINT_SECONDS = 120

Labelled = tuple[str, tuple[float | None, ...]]  # a text, and its label for each score, if known
_Batch = list[tuple[Tensor, Tensor]]


class TextClassifier(nn.Module):
    def __init__(self, transformer: Any, scores: int) -> None:
        super().__init__()
        self.transformer = transformer
        self.head = nn.Linear(transformer.config.hidden_size, scores)
        # The table of embeddings stays as the hub has it, so a bundle need not hold it.
        transformer.requires_grad_(False)
        self.layers[int(_FROZEN_LAYERS * len(self.layers)) :].requires_grad_(True)

    @property
    def layers(self) -> Any:
        return next(each for each in self.transformer.modules() if isinstance(each, nn.ModuleList))

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:  # (batch, tokens) -> (batch, scores)
        states = self.transformer(input_ids=ids, attention_mask=mask).last_hidden_state
        logits: Tensor = self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))
        return logits

    def logits(self, texts: Sequence[Tensor]) -> Tensor:
        """Of texts of any lengths, in half precision where that is faster."""
        device = self.head.weight.device
        ids = pad_sequence(list(texts), batch_first=True).to(device)
        mask = pad_sequence([torch.ones_like(text) for text in texts], batch_first=True).to(device)
        fast = device.type == "cuda" or torch.cpu.get_capabilities().get("avx512_bf16", False)
        with torch.autocast(device.type, torch.bfloat16, enabled=fast):
            return self.forward(ids, mask).float()


def batches_of(
    rows: Sequence[Labelled], windows: Callable[[str], list[Array]], seed: int
) -> list[_Batch]:
    """One pass over the rows, spelled as OCR might read them."""
    rng = random.Random(seed)
    filler = [text for text, labels in rows if set(labels) == {0}]
    tokenised = []
    for text, labels in rng.sample(rows, len(rows)):
        pieces = windows(as_if_read(text, rng))
        if filler and rng.random() < _WITH_FILLER:
            padded = windows(" ".join(rng.sample([text, rng.choice(filler)], 2)))
            pieces = padded if len(padded) == 1 else pieces
        # Any window of a harmless text is harmless. Which one of a harmful text is, is unknown.
        if len(pieces) == 1 or not any(labels):
            truth = torch.tensor([math.nan if label is None else label for label in labels])
            tokenised.append((torch.from_numpy(rng.choice(pieces)), truth))
    batches = []
    for start in range(0, len(tokenised), _SORTED_TOGETHER):
        ordered = sorted(tokenised[start : start + _SORTED_TOGETHER], key=lambda row: len(row[0]))
        batches += [ordered[i : i + _BATCH] for i in range(0, len(ordered), _BATCH)]
    return rng.sample(batches, len(batches))


def tune(
    model: TextClassifier,
    batches: Sequence[_Batch],
    checkpoint: Path,
    rate: float,
    progress: Progress,
) -> None:
    """In eval mode: over so few passes dropout only costs time, and a resumed run is exact."""
    layers = [model.head, *reversed(model.layers)]
    learning = [layer for layer in layers if next(layer.parameters()).requires_grad]
    adam = torch.optim.AdamW([{"params": layer.parameters()} for layer in learning], fused=True)
    first = _restore(checkpoint, model, adam) if checkpoint.exists() else 0
    saved = time.monotonic()
    model.eval()
    with progress("Text model", len(batches)) as advance:
        advance(first)
        for step in range(first, len(batches)):
            done = (step + 1) / (len(batches) + 1)
            for depth, group in enumerate(adam.param_groups):
                group["lr"] = rate * min(20 * done, 1 - done) * _LAYER_DECAY**depth
            adam.zero_grad()
            torch.autograd.backward(_loss(model, batches[step]))
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            adam.step()
            advance()
            if step == len(batches) - 1 or time.monotonic() - saved > _CHECKPOINT_SECONDS:
                _save(checkpoint, model, adam, step + 1)
                saved = time.monotonic()


def _loss(model: TextClassifier, batch: _Batch) -> Tensor:
    texts, labels = zip(*batch, strict=True)
    logits = model.logits(texts)
    truth = torch.stack(labels).to(logits)
    known = ~truth.isnan()
    losses = functional.binary_cross_entropy_with_logits(
        logits[known], truth[known], reduction="sum"
    )
    return losses / len(batch)


def _save(file: Path, model: nn.Module, adam: torch.optim.Optimizer, step: int) -> None:
    tensors = {f"model/{name}": p.data for name, p in model.named_parameters() if p.requires_grad}
    for index, moments in adam.state_dict()["state"].items():
        tensors |= {f"adam/{index}/{name}": value for name, value in moments.items()}
    file.parent.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file({"step": torch.tensor(step), **tensors}, file.with_suffix(".part"))
    file.with_suffix(".part").replace(file)


def _restore(file: Path, model: nn.Module, adam: torch.optim.Optimizer) -> int:
    tensors = safetensors.torch.load_file(file)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.data.copy_(tensors[f"model/{name}"])
    state = adam.state_dict()
    for key, value in tensors.items():
        if key.startswith("adam/"):
            _, index, name = key.split("/")
            state["state"].setdefault(int(index), {})[name] = value
    adam.load_state_dict(state)
    log.info("The text model resumes from %s.", file)
    return int(tensors["step"])
