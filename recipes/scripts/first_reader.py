"""Trains models/ocr/weights/first_reader.onnx, in about 45 minutes on one core.

python recipes/scripts/first_reader.py DATA WORK_FOLDER

It learns from what PP-OCR reads in real lines, and from drawn ones in the fonts that train.py
lists. Whatever is not ASCII, or PP-OCR is unsure of, it learns to read as OTHER.
A run that was stopped goes on from WORK_FOLDER.
"""

import gzip
import json
import random
import re
import string
import sys
from pathlib import Path

import cv2
import drawing
import numpy as np
import torch
from PIL import Image
from read_lines import real_lines
from torch import nn
from torch.nn import functional
from train import export

from memetag.models.ocr.first_reader import OTHER, SYMBOLS

ROUNDS, REAL, DRAWN = 130, 1900, 2100  # the lines of each kind in a round
COLUMNS = 9000  # in a batch
ANCHOR = 0.2  # the weight of PP-OCR's places for the symbols, so that both cut words alike
TOLERANCE = 12  # a line's loss from which it counts less and less: its label may be wrong
ACCENTED = ["es", "fr", "de", "pt", "pl", "tr", "cs", "ro", "it", "sv", "hu", "vi", "vi"]
FOREIGN = ["ru", "ru", "uk", "bg", "el", "el", "ar", "he", "hi", "ko", "th", "zh", "ja", "ka", "hy"]
IDS = {symbol: n for n, symbol in enumerate(SYMBOLS)}


class Layer(nn.Module):
    """A convolution whose weight is a matrix, as the Muon optimiser needs."""

    def __init__(self, inputs, outputs, kernel=(3, 3), stride=1, padding=1, dilation=1):
        super().__init__()
        self.kernel, self.steps = kernel, (stride, padding, dilation)
        width = kernel[0] * kernel[1] * inputs
        self.weight = nn.Parameter(torch.randn(outputs, width) / width**0.5)
        self.norm = nn.BatchNorm2d(outputs, momentum=0.03)

    def forward(self, x):
        weight = self.weight.unflatten(1, (*self.kernel, -1)).permute(0, 3, 1, 2)
        return self.norm(functional.conv2d(x, weight, None, *self.steps)).relu_()


class FirstReader(nn.Module):
    def __init__(self, width=192):
        super().__init__()
        self.half_size = nn.Sequential(Layer(3, 16, (4, 4), 2), Layer(16, 48, (4, 4), 2))
        self.strokes = nn.Sequential(Layer(48, 64, (4, 3), (2, 1)), Layer(64, 64))
        self.letters = Layer(64, width, (4, 4), (1, 2), (0, 1))
        self.context = nn.ModuleList(
            Layer(width, width, (1, 3), 1, (0, d), d) for d in (1, 1, 2, 1)
        )
        self.head = nn.Conv2d(width, len(SYMBOLS), 1)

    def forward(self, pixels):  # (n, 32, width, 3) -> (n, width / 8, symbols)
        x = self.half_size(pixels.permute(0, 3, 1, 2).float() / 127.5 - 1)
        x = self.letters(self.strokes(x))
        for layer in self.context:
            x = x + layer(x)
        return self.head(x)[:, :, 0].transpose(1, 2)


def text_to_draw(captions, rng):
    """And its language."""
    kind = rng.random()
    if kind < 0.28:
        language = rng.choice(ACCENTED if kind < 0.2 else FOREIGN)
        return " ".join(drawing.phrase(language, rng) for _ in range(rng.randint(1, 2))), language
    if kind < 0.4:  # so that it reads letters, and does not guess words
        pool = rng.choice([string.digits * 3, string.ascii_uppercase, string.ascii_letters])
        pool = (pool + string.digits) * 2 + string.punctuation + "....,,--//::$%" + " " * 20
        return " ".join("".join(rng.choices(pool, k=rng.randint(3, 24))).split()), "en"
    words = rng.choice(captions).split()[rng.randrange(3) :][: rng.randint(2, 7)]
    case = rng.choices([str.upper, str.capitalize, str.title, str], [2, 3, 1, 2])[0]
    return case(" ".join(words))[:40].strip(), "en"


def drawn_line(captions, photos, rng):
    text, language = text_to_draw(captions, rng)
    if (mask := drawing.letters(text, language, rng)) is None:
        return drawn_line(captions, photos, rng)
    if rng.random() < 0.03:  # upside down, or mirrored
        mask, text = mask[:: rng.choice([-1, 1]), ::-1], OTHER
    strip = drawing.line(mask, photos, rng)[0]
    width = max(strip.shape[1] * rng.uniform(0.9, 1.25), rng.uniform(11, 14) * len(text))
    low = cv2.resize(strip, (round(width), 36), interpolation=cv2.INTER_AREA)
    return low[2:-2], OTHER if language in FOREIGN else text, np.empty((0, 2))


def varied(strip, width, rng):
    stretch, tall = width / strip.shape[1], rng.uniform(0.9, 1.1)
    matrix = np.array([[stretch, 0, 0], [0, tall, 16 * (1 - tall) + rng.uniform(-1.5, 1.5)]])
    strip = cv2.warpAffine(strip, matrix, (width, 32), borderMode=cv2.BORDER_REPLICATE)
    if rng.random() < 0.3:
        strip = strip[:, :, rng.sample(range(3), 3)]
    if rng.random() < 0.3:
        strip = cv2.convertScaleAbs(strip, None, rng.uniform(0.6, 1.1), rng.uniform(0, 50))
    if rng.random() < 0.5:  # as the reader fills a strip up to a whole step
        strip[:, width - rng.randint(0, 4) :] = 128
    return 255 - strip if rng.random() < 0.1 else strip


def batches(lines, rng):
    """Lines of about one width, each stretched to a few widths that recur."""
    wanted = sorted((x[0].shape[1] * rng.uniform(0.88, 1.14), n) for n, x in enumerate(lines))
    groups = []
    while wanted:
        rows = max(4, min(64, int(COLUMNS / wanted[-1][0])))
        group, wanted = wanted[-rows:], wanted[:-rows]
        width = max(32, 16 * round(group[len(group) // 2][0] / 16))
        groups.append((width, [lines[n] for _, n in group]))
    return rng.sample(groups, len(groups))


def loss_of(network, width, lines, anchor, rng):
    strips, texts, marks = zip(*lines, strict=True)
    pixels = torch.from_numpy(np.stack([varied(strip, width, rng) for strip in strips]))
    with torch.autocast("cpu", torch.bfloat16):
        chances = network(pixels).float().log_softmax(-1)
    texts = [re.sub("[^ -~]+", OTHER, text) for text in texts]
    targets = torch.tensor([IDS[c] for text in texts for c in text], dtype=torch.long)
    lengths = [width // 8] * len(lines), [len(text) for text in texts]
    losses = functional.ctc_loss(
        chances.transpose(0, 1), targets, *lengths, reduction="none", zero_infinity=True
    )
    nothing_to_read = torch.tensor([text == OTHER for text in texts])
    losses = (-0.15 * chances[:, :, IDS[OTHER]].sum(1)).where(nothing_to_read, losses)
    loss = (TOLERANCE * (losses / TOLERANCE).log1p()).sum()
    rows = np.repeat(range(len(lines)), [len(x) for x in marks])
    places, symbols = np.concatenate(marks).T
    steps = (places * (width // 8)).astype(int).clip(max=width // 8 - 1)
    placed = -chances[rows, steps, symbols.astype(int)].sum()
    return (loss + anchor * placed) / (COLUMNS / 16), loss.item(), len(targets)


def fit(network, real, draw, checkpoint):
    matrices = [m.weight for m in network.modules() if isinstance(m, Layer)]
    rest = [p for p in network.parameters() if all(p is not m for m in matrices)]
    optimisers = [
        torch.optim.Muon(matrices, weight_decay=0.02, ns_steps=3),
        torch.optim.AdamW(rest, weight_decay=0, fused=True),
    ]
    first = 0
    if checkpoint.exists():
        first, state = torch.load(checkpoint)
        network.load_state_dict(state)
    for done in range(first, ROUNDS):
        rng, losses = random.Random(done), np.zeros(2)
        left = 1 - done / ROUNDS
        for optimiser, rate in zip(optimisers, (0.012, 0.003), strict=True):
            optimiser.param_groups[0]["lr"] = rate * min(1, left / 0.8)
        anchor = ANCHOR * max(0.04, 3 * left - 2.2)
        for batch in batches(rng.sample(real, REAL) + [draw(rng) for _ in range(DRAWN)], rng):
            loss, *sums = loss_of(network, *batch, anchor, rng)
            network.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(network.parameters(), 2)
            for optimiser in optimisers:
                optimiser.step()
            losses += sums
        torch.save((done + 1, network.state_dict()), checkpoint)
        print(f"round {done + 1}: loss {losses[0] / losses[1]:.4f} for each symbol", flush=True)


def main(data, work):
    torch.manual_seed(0)
    cv2.setNumThreads(1)
    # Many lines that PP-OCR is unsure of can be read, and would teach it to doubt too much.
    real = [x for n, x in enumerate(real_lines(data, work)) if OTHER not in x[1] or n % 3 == 0]
    with gzip.open(data / "captions/unlabelled.jsonl.gz", "rt") as rows:
        captions = [box for row in rows for box in json.loads(row)["text"].split(" / ")]
    rows = map(json.loads, (data / "gate/train.jsonl").read_text().splitlines())
    files = (data / "gate" / row["image"] for row in rows if row["source"] == "photos")
    photos = [np.asarray(Image.open(file).convert("RGB")) for file in files]
    network = FirstReader()
    fit(network, real, lambda rng: drawn_line(captions, photos, rng), work / "first_reader.pt")
    example = torch.zeros(1, 32, 64, 3, dtype=torch.uint8)
    export(nn.Sequential(network, nn.Softmax(-1)), example, "first_reader")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
