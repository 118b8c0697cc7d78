"""A model four times the size, too slow to serve, whose chances of hate the text model learns."""

import random
from pathlib import Path

import torch
from corpora import SCORES
from tokenizers import Tokenizer
from transformers import AutoModel

from memetag.cli.output import progress
from memetag.models.encoders.passages import Passages
from memetag.models.encoders.text_model import TOKENIZER, fetch
from memetag.trainer.fit.tuning import TextClassifier, batches_of, tune

BASE = "sentence-transformers/all-mpnet-base-v2"  # English only
# The share of each source's rows that it is tuned on.
LEARNS = {
    "captions": 1,
    "pridemm": 1,
    "hardest_captions": 1,
    "sbic_devtest": 0.6,
    "dynahate": 0.2,
    "group_captions": 0.15,
    "latent_hatred": 0.5,
}
TEACHES = ("captions", "pridemm", "sbic_devtest", "latent_hatred", "hatexplain", "spliced")
BATCH, NEGLIGIBLE = 48, 0.005


class Teacher:
    def __init__(self, rows: list[dict], checkpoint: Path) -> None:
        rng = random.Random(0)
        rows = [r for r in rows if r["split"] == "train"]
        rows = [r for r in rows if rng.random() < LEARNS.get(r["source"], 0)]
        self.passages = Passages(Tokenizer.from_file(str(fetch(BASE, TOKENIZER)[0])), 64)
        torch.manual_seed(0)
        transformer = AutoModel.from_pretrained(BASE, dtype=torch.float32)
        self.model = TextClassifier(transformer, len(SCORES))
        for weights in self.model.head.parameters():
            weights.data *= 10  # its states are that much smaller than the text model's
        labelled = [(r["text"], tuple(map(r.get, SCORES))) for r in rows]
        tune(self.model, batches_of(labelled, self.windows, 0), checkpoint, 1e-4, progress)

    def windows(self, text: str) -> list:
        return [window.ids for window in self.passages.windows(text)]

    def taught(self, rows: list[dict]) -> list[dict]:
        """A training row's label of hate is averaged with the teacher's chance, or is that."""
        texts = [r["text"] for r in rows if r["split"] == "train" and r["source"] in TEACHES]
        chances = self.chances(texts)

        def label(row: dict) -> float:
            chance = chances[row["text"]]
            mean = (chance + row.get("hate_speech", chance)) / 2
            return round(mean, 3) if mean > NEGLIGIBLE else 0.0

        return [r | {"hate_speech": label(r)} if r["text"] in chances else r for r in rows]

    @torch.inference_mode()
    def chances(self, texts: list[str]) -> dict[str, float]:
        ids = {text: torch.from_numpy(self.windows(text)[0]) for text in texts}
        ordered, found = sorted(ids, key=lambda text: len(ids[text])), {}
        with progress("Teacher", len(ordered)) as advance:
            for start in range(0, len(ordered), BATCH):
                some = ordered[start : start + BATCH]
                logits = self.model.logits([ids[text] for text in some])
                found |= zip(some, logits[:, 0].sigmoid().tolist(), strict=True)
                advance(len(some))
        return found
