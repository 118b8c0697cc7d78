"""How well Latin captions are read in each layout, and what looking for layouts costs.

python benchmarks/reading_layouts.py GATE_FOLDER captions|gate [COUNT]

`captions` draws on the photos of the gate's test split, in fonts that no constant was chosen on:
apt-get install fonts-open-sans fonts-liberation2 fonts-urw-base35 fonts-comic-neue \
    fonts-kaushanscript fonts-rufscript fonts-sjfonts fonts-leckerli-one fonts-humor-sans
`gate` reads the test split's images.
"""

import io
import json
import math
import random
import re
import subprocess
import sys
import textwrap
import time
from collections import Counter, defaultdict
from functools import cache, partial
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps
from rapidfuzz import fuzz

from memetag.models.extraction import Extraction
from memetag.models.features import Features
from memetag.models.ocr import reader
from memetag.models.post import Content
from memetag.models.runtime.device import Runtime
from memetag.models.settings import RuntimeSettings

PRINTED = [
    "Open Sans Condensed:bold",
    "Nimbus Sans Narrow:bold",
    "Open Sans:extrabold",
    "Liberation Sans:bold",
    "URW Gothic:demibold",
    "Comic Neue:bold",
]
HANDWRITTEN = ["Kaushan Script", "Rufscript", "Steve", "Delphine", "Leckerli One", "Humor Sans"]
SENTENCES = [
    "when it is a monday and i am late",
    "one does not simply fold a map",
    "my cat is in charge of this house",
    "what if i told you it was a bus",
    "nobody waters the office plants",
    "i will start my diet after lunch",
    "all of my socks are in the wash",
    "brace yourselves exams are coming",
    "that face you make at a full inbox",
    "we ran out of coffee at nine",
    "the printer knows you are in a hurry",
    "if it fits then i will sit in it",
    "grandma has found the group chat",
    "it works on my machine every time",
    "you had one job and it was toast",
    "winter is a long way to go for soup",
]
SIZE = 720, 600


@cache
def font_file(name: str) -> str:
    return subprocess.check_output(["fc-match", "-f", "%{file}", name], text=True)


class Sheet:
    """A photo, and one way of lettering it."""

    def __init__(self, photo: Path, fonts: list[str], rng: random.Random) -> None:
        self.image = Image.open(photo).convert("RGB").resize(SIZE)
        self.rng, self.file = rng, font_file(rng.choice(fonts))
        self.ink, self.outline = rng.choice(["white", "white", "yellow"]), rng.uniform(0.04, 0.11)

    def font(self, size: float) -> ImageFont.FreeTypeFont:
        return ImageFont.truetype(self.file, round(size))

    def write(self, text: str, at: tuple, size: float, on: Image.Image | None = None) -> None:
        style = {"stroke_width": max(1, round(self.outline * size)), "stroke_fill": "black"}
        draw = ImageDraw.Draw(on or self.image)
        draw.multiline_text(at, text, self.ink, self.font(size), "mm", align="center", **style)

    def fitted(self, text: str, at: tuple, columns: int, width: int) -> None:
        lines = textwrap.wrap(text, columns)
        size = min(64, 100 * width / max(map(self.font(100).getlength, lines)))
        self.write("\n".join(lines), at, size)


def outlined(sheet: Sheet, text: str) -> list[Image.Image]:
    sheet.fitted(text, (360, sheet.rng.choice([110, 490])), sheet.rng.randint(18, 36), 660)
    return [sheet.image]


def panels(sheet: Sheet, text: str) -> list[Image.Image]:
    texts = [text, sheet.rng.choice([x for x in SENTENCES if x != text.lower()])]
    sheet.rng.shuffle(texts)
    for x, words in zip((180, 540), texts, strict=True):
        sheet.fitted(words, (x, sheet.rng.randint(170, 210)), 14, sheet.rng.randint(240, 310))
    return [sheet.image]


def arc(least: int, most: int, sheet: Sheet, text: str) -> list[Image.Image]:
    turn = math.radians(sheet.rng.uniform(least, most))
    length = turn * 270 / math.sin(min(turn, math.pi) / 2)
    size = min(48, 100 * length / sheet.font(100).getlength(text))
    font = sheet.font(size)
    radius = font.getlength(text) / turn * sheet.rng.choice([1, 1, -1])
    top = 300 - radius * (1 - math.cos(turn / 2)) / 2
    for i, letter in enumerate(text):
        along = font.getlength(text[:i]) + (font.getlength(letter) - font.getlength(text)) / 2
        angle, tile = along / radius, Image.new("RGBA", (100, 100))
        sheet.write(letter, (50, 50), size, tile)
        tile = tile.rotate(-math.degrees(angle), Image.Resampling.BICUBIC)
        x, y = 360 + radius * math.sin(angle), top + radius * (1 - math.cos(angle))
        sheet.image.paste(tile, (round(x) - 50, round(y) - 50), tile)
    return [sheet.image]


def stacked(sheet: Sheet, text: str) -> list[Image.Image]:
    words, size = text.upper().split(), sheet.rng.randint(32, 44)
    step = size * sheet.rng.uniform(1, 1.2)
    for column, word in enumerate(words):
        for row, letter in enumerate(word):
            sheet.write(letter, (720 * (column + 0.5) / len(words), 50 + row * step), size)
    return [sheet.image]


def mirrored(sheet: Sheet, text: str) -> list[Image.Image]:
    flip = sheet.rng.choice([ImageOps.mirror, ImageOps.mirror, ImageOps.flip])
    return [flip(*outlined(sheet, text))]


def across_frames(sheet: Sheet, text: str) -> list[Image.Image]:
    words, step = text.split(), sheet.rng.choice([1, 1, 2, 4])
    sheet.write("example.org", (620, 575), 20)
    frames = {i: sheet.image.copy() for i in range(0, len(words), step)}
    for i, frame in frames.items():
        sheet.write(" ".join(words[i : i + step]), (360, 150), 44, frame)
    return list(frames.values())


LAYOUTS = {
    "outlined": outlined,
    "two panels": panels,
    "arc, 30 to 180°": partial(arc, 30, 180),
    "arc, 180 to 320°": partial(arc, 180, 320),
    "stacked": stacked,
    "mirrored": mirrored,
    "handwritten": outlined,
    "across frames": across_frames,
}


def encoded(frames: list[Image.Image]) -> bytes:
    file = io.BytesIO()
    if len(frames) == 1:
        frames[0].save(file, "JPEG", quality=80)
    else:
        frames[0].save(file, "TIFF", save_all=True, append_images=frames[1:])
    return file.getvalue()


def words_of(text: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", text.lower())


def is_glued(wanted: list[str], text: str) -> bool:
    runs = {"".join(wanted[i:j]) for j in range(len(wanted) + 1) for i in range(j - 1)}
    return bool((runs - {*wanted}) & {*words_of(text)})


def read(image: bytes) -> Features:
    return Extraction(Content(image=image), runtime).read(ocr, ())


def captions(rows: list[dict], count: int) -> None:
    """A caption counts only as far as one block holds it, in order."""
    photos = [row["image"] for row in rows if row["source"] == "photos"]
    print("layout            captions   exact  similarity   glued  unexamined    lost")
    for name, layout in LAYOUTS.items():
        rng, n = random.Random(name), Counter()
        total = 8 * count if name == "outlined" else count
        for _ in range(total):
            wanted, by_hand = rng.choice(SENTENCES), name == "handwritten"
            sheet = Sheet(rng.choice(photos), HANDWRITTEN if by_hand else PRINTED, rng)
            text = wanted.upper() if rng.random() < 0.7 and not by_hand else wanted
            features = read(encoded(layout(sheet, text)))
            blocks = [" ".join(words_of(block)) for block in features.text.split("\n\n")]
            exact = any(f" {wanted} " in f" {block} " for block in blocks)
            similarity = 1 if exact else max(fuzz.ratio(wanted, block) for block in blocks) / 100
            n.update(
                exact=exact,
                similarity=similarity,
                glued=is_glued(wanted.split(), features.text),
                unexamined=bool(features.unexamined),
                lost=similarity < 0.8 and not features.unexamined,
            )
        shares = (f"{x / total:{w}.1%}" for x, w in zip(n.values(), (7, 11, 7, 11, 7), strict=True))
        print(f"{name:17} {total:8}", *shares, flush=True)


def gate(rows: list[dict], count: int) -> None:
    spent = Counter()

    def timed(step):
        def run(*arguments, **options):
            start = time.process_time()
            result = step(*arguments, **options)
            spent["layouts"] += time.process_time() - start
            return result

        return run

    ocr._in_any_layout = timed(ocr._in_any_layout)
    reader.with_mirrors = timed(reader.with_mirrors)
    reader.in_reading_order = timed(reader.in_reading_order)
    totals = defaultdict(Counter)
    for row in random.Random(0).sample(rows, min(count, len(rows))):
        spent.clear()
        start = time.process_time()
        unexamined = bool(read(row["image"].read_bytes()).unexamined)
        seconds = time.process_time() - start
        for group in (row["source"], "all"):
            totals[group].update(spent, images=1, unexamined=unexamined, seconds=seconds)
    print("source            images  unexamined  reading ms  of which layouts")
    for group, n in sorted(totals.items()):
        print(
            f"{group:17} {n['images']:6} {n['unexamined']:11d} "
            f"{1000 * n['seconds'] / n['images']:11.1f} {n['layouts'] / n['seconds']:17.1%}"
        )


runtime = Runtime.choose(RuntimeSettings(device="cpu"))
ocr = reader.Ocr.load(runtime)

if __name__ == "__main__":
    folder, task = Path(sys.argv[1]), {"captions": captions, "gate": gate}[sys.argv[2]]
    rows = [json.loads(line) for line in (folder / "test.jsonl").read_text().splitlines()]
    rows = [row | {"image": folder / row["image"]} for row in rows]
    task(rows, int(sys.argv[3]) if sys.argv[3:] else 40 if task is captions else len(rows))
