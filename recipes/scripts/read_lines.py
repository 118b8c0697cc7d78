"""Lines of real images, with what PP-OCR reads in them: what the first reader learns from."""

import random
from pathlib import Path

import numpy as np

from memetag.models.budget import Budget
from memetag.models.images.decoding import pictures, without_border
from memetag.models.ocr.detection import find_lines
from memetag.models.ocr.first_reader import OTHER, SYMBOLS
from memetag.models.ocr.lines import STEP, padded
from memetag.models.ocr.networks import OcrNetworks
from memetag.models.ocr.spelling import spell
from memetag.models.runtime.device import Runtime
from memetag.models.settings import RuntimeSettings
from memetag.trainer.data.datasets import read_datasets

# Not those of benchmarks/workloads.py.
SOURCES = {"religious", "harmeme", "posters", "tv_news"}
SURE, TINY, LONGEST = 0.7, 16, 1200


def lines_of(file, networks, symbols):
    """Each low strip, its words, and its symbols with their places as shares of its width."""
    picture = without_border(next(pictures(file.read_bytes(), None, Budget(), None)))
    boxes = find_lines(networks.detector, picture, range(len(picture)), Budget())
    for box in [box for box in boxes if box.strip_width < LONGEST][:30]:
        low = box.low_strip(picture)
        shown = box.strip(picture) if box.height < TINY else low
        [steps] = networks.recogniser([padded(shown, STEP)])
        ids = steps[:, 0].astype(int)
        runs = np.cumsum(np.diff(ids, prepend=0) != 0)
        best = np.zeros(runs[-1] + 1)
        np.maximum.at(best, runs, steps[:, 1])
        letters = (ids != 0) & (ids != len(symbols) - 1)
        steps[letters & (best[runs] < SURE), 0] = symbols.index(OTHER)
        marks = [
            ((i + 0.5) * STEP / shown.shape[1], symbols[int(steps[i, 0])]) for i in ids.nonzero()[0]
        ]
        yield low, spell([steps], symbols)[0], marks


def real_lines(data: Path, work: Path):
    """They are kept in `work`, a file for each 100 images."""
    networks = OcrNetworks.load(Runtime.choose(RuntimeSettings(device="cpu")))
    symbols = [s if s in SYMBOLS else OTHER for s in networks.symbols]
    rows = [*read_datasets([data / "memes"]), *read_datasets([data / "gate"])]
    files = sorted({r.image.resolve() for r in rows if r.split == "train" and r.source in SOURCES})
    random.Random(0).shuffle(files)
    for start in range(0, len(files), 100):
        if not (kept := work / f"lines-{start}.npz").exists():
            found = [x for f in files[start : start + 100] for x in lines_of(f, networks, symbols)]
            strips, texts, marks = zip(*found, strict=True)
            np.savez(
                work / "part.npz",
                pixels=np.hstack(strips),
                ends=np.cumsum([strip.shape[1] for strip in strips]),
                texts=texts,
                marks=[(n, at, SYMBOLS.index(s)) for n, x in enumerate(marks) for at, s in x],
            )
            (work / "part.npz").replace(kept)
        yield from stored(kept)


def stored(file):
    data = dict(np.load(file))
    for n, strip in enumerate(np.split(data["pixels"], data["ends"][:-1], axis=1)):
        yield strip.copy(), str(data["texts"][n]), data["marks"][data["marks"][:, 0] == n, 1:]
