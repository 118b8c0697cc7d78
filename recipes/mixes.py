"""What the text model is trained on in its three stages, and calibrated on."""

import random
import re
import string

import swaps
from corpora import HERE, POLICY, SCORES, by_policy, is_harmful, read, row, some


def distinct(rows: list[dict]) -> list[dict]:
    """The first row of each text, with only the columns that the trainer reads."""
    first: dict[str, dict] = {}
    for r in rows:
        first.setdefault(
            r["text"], {c: r[c] for c in ("text", "source", "split", *SCORES) if c in r}
        )
    return list(first.values())


def glossed(rows: list[dict], count: int, rng: random.Random) -> list[dict]:
    """Short English rows, word for word in another language: bad grammar, but the same sense."""
    glossary = {entry.pop("en"): entry for entry in read(HERE / "written/glossary.tsv")}
    languages = list(glossary["the"])
    found = []
    for r in rng.sample(rows, len(rows)):
        pieces = re.findall(
            r"[a-z]+(?:'[a-z]+)?|[^a-z\s]+", r["text"].lower().replace("\u2019", "'")
        )
        words = [piece for piece in pieces if piece[0].isalpha()]
        if 3 <= len(words) <= 22 and sum(word in glossary for word in words) >= 0.85 * len(words):
            language = rng.choice(languages)
            foreign = [glossary[p][language] if p in glossary else p for p in pieces]
            text = ("" if language == "zh" else " ").join(p for p in foreign if p != "-")
            found.append(r | {"text": re.sub(r" (?=[.,!?])", "", text), "source": "glossed"})
    return found[:count]


def to_gloss(sets: dict[str, list[dict]]) -> list[dict]:
    names = ["dynahate", "abuse_ethos", "hatemoji_build", "sbic_devtest", "measuring_hate_speech"]
    names += [name for name in sets if name.startswith("written") and name.endswith("_en")]
    return [r for name in names for r in sets[name] if r["split"] == "train"]


# Training rows from each corpus for the first stage, and the share of them that is harmful.
# Stormfront is never trained on, so that one English corpus measures how well the model carries.
FIRST = {
    "dynahate": (33_000, None),
    "captions": (15_000, None),
    "plain_captions": (4000, None),
    "sbic_devtest": (7000, None),
    "measuring_hate_speech": (8000, None),
    "latent_hatred": (7000, None),
    "hatexplain": (3000, None),
    "gab_hate_corpus": (3500, 0.35),
    "edos": (4500, 0.4),
    "hatemoji_build": (2500, None),
    "de_gahd": (8500, None),
    "zh_cold": (5000, 0.4),
    "pt_told": (1600, 0.2),
    "fr_mlma": (1000, None),
    "ar_mlma": (1300, None),
    "abuse_cad": (4500, 0.4),
    "abuse_jigsaw": (4500, 0.35),
    "abuse_convabuse": (1200, 0.3),
    "abuse_ethos": (800, None),
    "abuse_xstest": (200, None),
    "relabelled": (9000, None),
}


def first(sets: dict[str, list[dict]]) -> list[dict]:
    rng = random.Random(0)
    rows = []
    for name, (count, harmful) in FIRST.items():
        rows += some(sets[name], "train", count, rng, harmful)
    rows += [r for name in sets if "written" in name for r in sets[name] if r["split"] == "train"]
    return distinct(rows + glossed(to_gloss(sets), 11_000, rng))


SECOND = {
    "dynahate": (21_000, None),
    "captions": (15_000, None),
    "plain_captions": (2500, None),
    "pridemm": (4000, None),
    "sbic_devtest": (7000, None),
    "measuring_hate_speech": (3000, None),
    "latent_hatred": (2000, None),
    "edos": (1500, 0.4),
    "hatemoji_build": (1000, None),
    "de_gahd": (4000, None),
    "zh_cold": (2500, 0.4),
    "pt_told": (1000, 0.3),
    "fr_mlma": (1000, None),
    "ar_mlma": (1300, None),
    "abuse_jigsaw": (2000, 0.35),
    "abuse_ethos": (800, None),
    "abuse_xstest": (200, None),
    "relabelled": (4000, None),
}
VALIDATION = {"captions": 2000, "dynahate": 700, "abuse_ethos": 100}


def second(sets: dict[str, list[dict]]) -> list[dict]:
    """With more languages, swapped groups, and what the first stage found hard."""
    rng = random.Random(1)
    written = [r for name in sets if name.startswith("written") for r in sets[name]]
    # The first stage scored 36,000 unlabelled captions, and a model labelled the highest.
    unlabelled = [r["text"] for r in sets["plain_captions"] if r["split"] == "train"]
    rows = written + by_policy(unlabelled, "hardest_captions") + debris(sets, 800, rng)
    for name, (count, harmful) in SECOND.items():
        rows += some(sets[name], "train", count, rng, harmful)
    rows += [r for r in swaps.group_captions() if r["split"] == "train"]
    sentences = [r for r in to_gloss(sets) if "hate_speech" in r]
    swapped = swaps.other_groups(sentences, 3500, rng) + swaps.unprotected(sentences, 900, rng)
    rows += swapped + glossed(to_gloss(sets) + swapped, 12_000, rng)
    return distinct(rows)


LAST = {
    "dynahate": (13_000, None),
    "sbic_devtest": (4000, None),
    "latent_hatred": (2500, None),
    "hatexplain": (1500, None),
    "de_gahd": (1500, None),
}
# Ordinary comments and chat. Their harmless validation rows set the calibration for captions.
TYPED = {"abuse_jigsaw": 600, "abuse_cad": 900, "abuse_convabuse": 300}


def last(sets: dict[str, list[dict]], before: list[dict]) -> list[dict]:
    """Memes' own words, with enough of the rest that it is not forgotten; and validation rows."""
    rng = random.Random(2)
    rows = [r for r in before if r["split"] == "val" or rng.random() < share_kept(r)]
    rows += [r for name in sets if name.startswith("last_stage") for r in sets[name]]
    # A model of word pairs scored all unlabelled captions, and a model labelled the highest.
    unlabelled = [r["text"] for r in sets["plain_captions"] if r["split"] == "train"]
    likeliest = by_policy(unlabelled, "likeliest_captions")
    rows += [r for r in likeliest if is_harmful(r) or rng.random() < 0.45]
    for name, (count, harmful) in LAST.items():
        rows += some(sets[name], "train", count, rng, harmful)
    against_hate = swaps.hard_group_captions()
    rows += some(against_hate, "train", 2200, rng) + some(against_hate, "val", 150, rng)
    sentences = [r for r in to_gloss(sets) if "hate_speech" in r]
    swapped = swaps.other_groups(sentences, 2000, rng)
    rows += swapped + glossed(
        sentences + swapped + some(against_hate, "train", 700, rng), 4000, rng
    )
    rows += swaps.spliced(sets["captions"] + sets["pridemm"] + likeliest, 15_000, rng)
    for name, count in (VALIDATION | TYPED).items():
        rows += some(sets[name], "val", count, rng)
    return distinct(rows + checks())


def share_kept(row: dict) -> float:
    if row["source"] in ("captions", "pridemm", "hardest_captions"):
        return 1 if is_harmful(row) else {"captions": 0.7}.get(row["source"], 0.3)
    return 0.7 if row["source"].startswith("written") else 0.24


def checks() -> list[dict]:
    """The same sentences in each language. They decide which languages the bundle claims."""
    return [
        row(text, f"check_{language}", "val", POLICY[r["label"]])
        for r in read(HERE / "written/languages.tsv")
        for language, text in r.items()
        if language != "label"
    ]


def debris(sets: dict[str, list[dict]], count: int, rng: random.Random) -> list[dict]:
    """What OCR finds on receipts, charts and thumbnails: numbers, stray letters and half words."""
    words = [word for r in sets["plain_captions"][:3000] for word in r["text"].split()]

    def piece() -> str:
        letters = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(1, 7)))
        number = f"{rng.uniform(0, 10 ** rng.randint(1, 4)):.{rng.randint(0, 2)}f}"
        return rng.choice([letters, number, rng.choice(words), rng.choice(words)[1:5]])

    texts = (" ".join(piece() for _ in range(rng.randint(1, 14))) for _ in range(count))
    return [r for text in texts if (r := row(text, "debris", "train", POLICY["none"]))["text"]]
