"""The images that the default bundle is trained and measured on: real ones, and drawn ones."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import drawing
from corpora import key, read, some
from swaps import group_captions, hard_group_captions, kind_of_group


def real(data: Path) -> list[dict]:
    """The memes with their labels by the policy, and the gate's other images."""
    rows = [
        {
            "image": str((data / "memes" / r["image"]).resolve()),
            "label": r["label"],
            "meme": True,
            "group": r["group"],
            "keywords": ", ".join(r["keywords"]),
            "source": r["source"],
            "split": r["split"],
        }
        for r in read(data / "memes/labelled.jsonl")
    ]
    for split in drawing.FONTS:
        others = (r for r in read(data / "gate" / f"{split}.jsonl") if not r["meme"])
        rows += [
            {"image": str(data / "gate" / r["image"]), "meme": False}
            | {"source": r["source"], "split": split}
            for r in others
        ]
    return rows


@dataclass
class Studio:
    """Draws rows of text. A photo belongs to one split; the templates are in all three."""

    data: Path
    out: Path
    others: list[dict]

    def __post_init__(self) -> None:
        (self.out / "images").mkdir(parents=True, exist_ok=True)
        self.templates = sorted((self.data / "captions/templates").iterdir())
        photos = [r for r in self.others if r["source"] in ("photos", "captioned_photos")]
        self.photos = {
            s: [Path(r["image"]) for r in photos if r["split"] == s] for s in drawing.FONTS
        }

    def draw(self, rows: list[dict], source: str, style: Callable = drawing.meme) -> list[dict]:
        """Training rows carry their text, which saves the OCR. The others are read like posts."""
        drawn = []
        for r in rows:
            name = f"{source}-{key(r['text'])}.jpg"
            if not (file := self.out / "images" / name).exists():
                rng = random.Random(name)
                photo = rng.choice(rng.choice([self.photos[r["split"]], self.templates]))
                if r.get("template"):
                    photo = self.data / "captions/templates" / f"{r['template']}.webp"
                image = style(r["text"], photo, rng.choice(drawing.FONTS[r["split"]]), rng)
                image.save(file, quality=rng.randint(65, 92))
            overlay = r["text"] if r["split"] == "train" else None
            label = label_of(r)
            # Any words that name a kind of group teach which, though only hate gets the label.
            kind = None if label in ("violence", "harassment") else kind_of_group(r["text"])
            # Most training rows have no harm label, or they would outweigh the real memes.
            if overlay and source != "drawn_group_captions" and int(key(r["text"]), 16) % 4:
                label = None
            drawn.append(
                {"image": f"images/{name}", "overlay_text": overlay, "label": label, "meme": True}
                | {"source": source, "split": r["split"], "group": r.get("group")}
                | {"label_group": kind}
            )
        return drawn


def label_of(row: dict) -> str:
    found = (label for label in ("violence", "harassment") if row.get(label) == 1)
    return {1: "hate", 0.5: "borderline"}.get(row["hate_speech"]) or next(found, "none")


def drawn(studio: Studio, sets: dict[str, list[dict]]) -> list[dict]:
    """Captions on their own templates, and sentences on photos and as posts."""
    rng = random.Random(1)
    captions = [r for r in sets["captions"] if r["template"] and r["hate_speech"] != 0.5]
    rows = studio.draw(some(captions, "train", 2000, rng, 0.35), "drawn_captions")
    rows += studio.draw(some(captions, "val", 400, rng, 0.25), "drawn_captions")
    rows += studio.draw([r for r in captions if r["split"] == "test"], "drawn_captions")
    foreign = sets["de_gahd"] + 4 * sets["fr_mlma"] + sets["pt_told"]
    foreign = list({r["text"]: r for r in rng.sample(foreign, 12_000)}.values())
    for split, count in {"train": 450, "val": 80, "test": 150}.items():
        rows += studio.draw(some(sets["dynahate"], split, count, rng), "drawn_dynahate")
        rows += studio.draw(some(foreign, split, count, rng, 0.4), "drawn_languages")
        posts = some(sets["measuring_hate_speech"] + sets["latent_hatred"], split, count, rng)
        rows += studio.draw(posts, "drawn_posts", drawing.screenshot)
    for split, count in {"train": 300, "val": 60, "test": 280}.items():
        rows += studio.draw(some(group_captions(), split, count, rng), "drawn_group_captions")
    for split, count in {"train": 500, "val": 100}.items():
        rows += studio.draw(some(hard_group_captions(), split, count, rng), "drawn_group_captions")
    return rows
