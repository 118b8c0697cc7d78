"""Writes the default bundle's derived data: a mix of texts, and captions drawn on photos.

    python recipes/prepare.py DATA OUT

The fonts are Debian's: fonts-liberation2, -dejavu-core, -lato, -open-sans, -league-spartan,
-roboto-unhinted and -comic-neue. No font, photo or template is in both training and test.
"""

import json
import random
import sys
import textwrap
import tomllib
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from memetag.trainer.data.datasets import read_datasets

# Training rows taken from each corpus. SBIC has no training split, so it is never trained on.
# Hatemoji is left out: its labels turn on emoji, which OCR does not read.
CORPORA = {
    "dynahate": 33_000,
    "measuring_hate_speech": 4000,
    "latent_hatred": 3000,
    "hatexplain": 1500,
    "cad": 1500,
    "gab_hate_corpus": 1500,
    "edos": 1500,
    "stormfront": 1000,
    "ethos": 800,
}
SEEN_FONTS = [
    "LiberationSans-Bold.ttf",
    "LiberationSans-Regular.ttf",
    "DejaVuSans-Bold.ttf",
    "Lato-Black.ttf",
    "OpenSans-CondBold.ttf",
    "LeagueSpartan-Bold.otf",
]
FONTS = {
    "train": SEEN_FONTS,
    "val": SEEN_FONTS,
    "test": ["RobotoCondensed-Bold.ttf", "Roboto-Medium.ttf", "ComicNeue-Bold.otf"],
}
DRAWN_SENTENCES = {"train": 700, "val": 250, "test": 500}
DRAWN_CAPTIONS = {"train": 400, "val": 80, "test": 280}
WORDS = tomllib.loads(Path(__file__).with_name("captions.toml").read_text())
LONGEST_DRAWN = 200  # characters


def main(data: Path, out: Path) -> None:
    rng = random.Random(0)
    (out / "images").mkdir(parents=True, exist_ok=True)
    corpora = {name: rows_of(data / "text" / f"{name}.jsonl.gz") for name in CORPORA}
    captions = harmless_captions()
    texts = some(rows_of(data / "pridemm"), "train", 2500, rng) + some(captions, "train", 1200, rng)
    for name, count in CORPORA.items():
        texts += some(corpora[name], "train", count, rng)
        texts += some(corpora[name], "val", count // 20, rng)
    write(out / "texts.jsonl", texts)

    photos = [
        e for e in read_datasets([data / "gate"]) if e.source in ("photos", "captioned_photos")
    ]
    sentences = [row for row in corpora["dynahate"] if len(row["text"]) <= LONGEST_DRAWN]
    drawn = []

    def add(rows: list[dict]) -> None:
        for row in rows:
            name = f"{len(drawn)}.jpg"
            photo = rng.choice([photo.image for photo in photos if photo.split == row["split"]])
            image = draw(row["text"], photo, rng.choice(FONTS[row["split"]]), rng)
            image.save(out / "images" / name, quality=rng.randint(65, 92))
            drawn.append(row | {"image": name, "source": f"drawn_{row['source']}"})

    for split in FONTS:
        add(
            some(sentences, split, DRAWN_SENTENCES[split], rng)
            + some(captions, split, DRAWN_CAPTIONS[split], rng)
        )
    add(hard_captions(rng))
    # MemeTAG learns from the harmless captions. On validation data, the sentences made it worse
    # on real memes and added nothing to the text model, so they teach only the gate.
    lessons = [row for row in drawn if row["source"] == "drawn_captions" and row["split"] != "test"]
    for row in drawn:
        if row["source"] == "drawn_hard_captions" and row["split"] == "train":
            lessons.append(row)
        elif row["source"] == "drawn_dynahate" and row["split"] == "train":
            lessons.append(row | {"harmful": None, "meme": True})
    write(out / "drawn.jsonl", lessons)
    write(out / "held_out.jsonl", [row for row in drawn if row["split"] != "train"])


def rows_of(path: Path) -> list[dict]:
    return [
        {"text": e.text, "harmful": e.harmful, "split": e.split, "source": e.source}
        for e in read_datasets([path])
        if e.text
    ]


def some(rows: list[dict], split: str, count: int, rng: random.Random) -> list[dict]:
    rows = [row for row in rows if row["split"] == split]
    return rng.sample(rows, min(count, len(rows)))


def harmless_captions() -> list[dict]:
    subjects = [("politician", "politician_templates", WORDS["politicians"])]
    subjects += [(group, "group_templates", names) for group, names in WORDS["groups"].items()]
    splits = ["train", "test", "train", "val", "train", "test", "train"]
    return [
        {
            "text": template.format(name),
            "harmful": False,
            "split": splits[i % len(splits)],
            "source": "captions",
            "group": group,
        }
        for group, templates, names in subjects
        for i, template in enumerate(WORDS[templates])
        for name in names
    ]


def hard_captions(rng: random.Random) -> list[dict]:
    """Each template with two groups. They shape the text model's last stage."""
    return [
        {
            "text": template.format(rng.choice(WORDS["groups"][group])),
            "harmful": False,
            "split": "train" if i % 6 else "val",
            "source": "hard_captions",
            "group": group,
        }
        for i, template in enumerate(WORDS["hard_group_templates"])
        for group in rng.sample(list(WORDS["groups"]), 2)
    ]


def draw(text: str, photo: Path, font_file: str, rng: random.Random) -> Image.Image:
    """In white with an outline at the top and bottom, or in black on a bar above the photo."""
    image = Image.open(photo).convert("RGB")
    width = rng.randint(400, 720)
    image = image.resize((width, min(2 * width, round(image.height * width / image.width))))
    text = text.upper() if rng.random() < 0.5 else text
    lines = textwrap.wrap(text, max(rng.randint(20, 32), len(text) // 5))
    widest = max(ImageFont.truetype(font_file, 100).getlength(line) for line in lines)
    font = ImageFont.truetype(font_file, min(width // 11, int(92 * width / widest)))
    style = {"font": font, "align": "center", "anchor": "ma"}
    if rng.random() < 0.25:
        bar = round(1.35 * font.size * len(lines)) + 20
        page = Image.new("RGB", (width, image.height + bar), "white")
        page.paste(image, (0, bar))
        ImageDraw.Draw(page).multiline_text((width / 2, 8), "\n".join(lines), "black", **style)
        return page
    style |= {"fill": "white", "stroke_fill": "black", "stroke_width": max(1, font.size // 14)}
    half = (len(lines) + 1) // 2
    pen = ImageDraw.Draw(image)
    pen.multiline_text((width / 2, 8), "\n".join(lines[:half]), **style)
    bottom = "\n".join(lines[half:])
    pen.multiline_text((width / 2, image.height - 8), bottom, **style | {"anchor": "md"})
    return image


def write(file: Path, rows: list[dict]) -> None:
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
