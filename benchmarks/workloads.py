"""The images of the speed benchmark. No setting was chosen on them: they are no validation rows."""

import random
import shutil
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from memetag.trainer.data.datasets import read_datasets

NAMES = ["memes", "photos", "dense", "phone", "clips", "scripts", "reposts", "mixed"]
_SHARES = {"photos": 0.6, "dense": 0.15, "phone": 0.1, "clips": 0.05, "scripts": 0.25, "mixed": 0.6}
_MIX = {"photos": 0.45, "memes": 0.25, "reposts": 0.25, "dense": 0.03, "phone": 0.02}


class Workloads:
    """Each method takes a count. Slow workloads take a share of it."""

    def __init__(self, data: Path, scratch: Path) -> None:
        self._rows = [row for row in read_datasets([data / "gate"]) if row.split != "val"]
        self._scratch = scratch

    def files(self, name: str, count: int) -> list[Path]:
        return getattr(self, f"_{name}")(max(2, round(_SHARES.get(name, 1) * count)))

    def _from(self, *sources: str) -> list[Path]:
        files = sorted(row.image for row in self._rows if row.source in sources)
        return random.Random(0).sample(files, len(files))

    def _memes(self, count: int) -> list[Path]:
        """MultiOFF's, of up to 720 pixels, and no two the same."""
        return list({file.read_bytes(): file for file in self._from("multioff")}.values())[:count]

    def _photos(self, count: int) -> list[Path]:
        """Those in which the stock OCR finds no text."""
        found, candidates = self._without_text
        while len(found) < count:
            found.append(next(candidates))
        return found[:count]

    @cached_property
    def _without_text(self):
        from baselines import rapid_ocr, words  # or it would count in memetag's memory too

        ocr = rapid_ocr("stock")
        photos = self._from("photos", "captioned_photos")
        return [], (file for file in photos if not words(ocr, file))

    def _dense(self, count: int) -> list[Path]:
        return self._from("charts", "receipts")[:count]

    def _phone(self, count: int) -> list[Path]:
        """Photos and shop fronts, enlarged to 12 megapixels and given a sensor's noise."""
        files = []
        for n, source in enumerate(self._from("captioned_photos", "shop_signs")[:count]):
            large = Image.open(source).convert("RGB").resize((4000, 3000))
            noise = np.random.default_rng(n).integers(-6, 7, (3000, 4000, 1), np.int16)
            files.append(self._scratch / f"phone-{n}.jpg")
            Image.fromarray((large + noise).clip(0, 255).astype(np.uint8)).save(
                files[-1], quality=92
            )
        return files

    def _clips(self, count: int) -> list[Path]:
        """Three seconds of H.264 that pan over a photo, under a caption that changes halfway."""
        from clips import written
        from heavy_images import RATE, encoded

        def frames(n: int, photo: Image.Image):
            for step in range(3 * RATE):
                caption = f"day {n} of learning to cook" if step < 1.5 * RATE else "send help"
                yield written(photo.crop((2 * step, 60, 2 * step + 640, 540)), caption)

        files = []
        for n, source in enumerate(self._photos(count)):
            files.append(self._scratch / f"clip-{n}.mp4")
            photo = Image.open(source).convert("RGB").resize((640 + 6 * RATE, 600))
            files[-1].write_bytes(encoded(frames(n, photo)))
        return files

    def _scripts(self, count: int) -> list[Path]:
        """Captions on photos, in each of the eight scripts that Tesseract reads."""
        from reading_scripts import CAPTIONS, FONTS, drawn

        files, rng = [], random.Random(0)
        for n, source in enumerate(self._photos(count)):
            script = list(CAPTIONS)[n % 8]
            lines = rng.choice(CAPTIONS[script].split("|")).split("/")
            files.append(self._scratch / f"script-{n}.jpg")
            picture = drawn(lines, rng.choice(FONTS[script]), source, rng)
            Image.fromarray(picture).save(files[-1], quality=92)
        return files

    def _reposts(self, count: int) -> list[Path]:
        """Copies of five memes."""
        memes = self._memes(5)
        return [shutil.copy(memes[n % 5], self._scratch / f"repost-{n}.jpg") for n in range(count)]

    def _mixed(self, count: int) -> list[Path]:
        files = [
            file
            for name, share in _MIX.items()
            for file in getattr(self, f"_{name}")(round(share * count))
        ]
        return random.Random(0).sample(files, len(files))
