"""The research corpora and the captions, as rows with a label for each of the text scores."""

import csv
import gzip
import hashlib
import json
import random
import re
from pathlib import Path

from sklearn.feature_extraction.text import HashingVectorizer

SCORES = ("hate_speech", "violence", "harassment")
# By the policy's label. A score that is absent is not known: a hateful text may be a threat too.
POLICY = {
    "none": {"hate_speech": 0, "violence": 0, "harassment": 0},
    "borderline": {"hate_speech": 0.5, "violence": 0, "harassment": 0},
    "hate": {"hate_speech": 1},
    "violence": {"hate_speech": 0, "violence": 1},
    "harassment": {"hate_speech": 0, "violence": 0, "harassment": 1},
}
# An insult at a politician or a party is allowed, and ranks between a clean text and bullying.
VOTES = {"yes": 1, "borderline": 0.5, "public": 0.2, "no": 0}
HERE = Path(__file__).parent
MEASURING_ONLY = ("es_hateval", "it_haspeede", "ru_toxicity")
NEAR_COPY = 0.8  # the cosine between two texts' sets of words and pairs of words


def read(file: Path) -> list[dict]:
    with (gzip.open if file.suffix == ".gz" else open)(file, "rt", encoding="utf-8") as lines:
        if file.suffix == ".tsv":
            return list(csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))
        return [json.loads(line) for line in lines]


def write(file: Path, rows: list[dict]) -> None:
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def key(text: str) -> str:
    """Stands for a text in the recipe's own labels, which must not quote the data."""
    return hashlib.sha256(" ".join(re.findall(r"\w+", text.casefold())).encode()).hexdigest()[:12]


def row(text: str, source: str, split: str, scores: dict) -> dict:
    text = " ".join(re.sub(r"@user|<user>|<number>|\[linebreak\]|\bRT\b:?| / ", " ", text).split())
    known = {name: float(label) for name, label in scores.items() if label is not None}
    return {"text": text, "source": source, "split": split, **known}


def load(data: Path) -> dict[str, list[dict]]:
    """By source. No training row is a near-copy of a row or a meme that is measured on."""
    sets = {}
    for file in sorted([*data.glob("text/*.gz"), *data.glob("languages/*.gz")]):
        name = file.name.split(".")[0]
        sets[name] = [
            row(r["text"], name, r["split"], {"hate_speech": r["hateful"]}) for r in read(file)
        ]
    # SBIC's copy has no training split, and its jokes are the nearest thing to memes here.
    for number, joke in enumerate(sets["sbic_devtest"]):
        joke["split"] = "train" if number % 12 else "val"
    for file in sorted(data.glob("abuse/*.gz")):
        name = f"abuse_{file.name.split('.')[0]}"
        sets[name] = [
            row(r["text"], name, r["split"], {s: r[s.removesuffix("_speech")] for s in SCORES})
            for r in read(file)
        ]
    sets["captions"] = [
        row(r["text"], "captions", r["split"], POLICY[r["label"]]) | {"template": r["template"]}
        for r in read(data / "captions/labelled.jsonl.gz")
    ]
    sets["plain_captions"] = [
        row(r["text"], "plain_captions", "train" if i % 200 else "val", POLICY["none"])
        | {"template": r["template"]}
        for i, r in enumerate(read(data / "captions/unlabelled.jsonl.gz"))
    ]
    sets |= written()
    relabel(sets)

    held_out = {key(r["text"]) for rows in sets.values() for r in rows if r["split"] != "train"}
    for name, rows in sets.items():
        sets[name] = [
            r
            for r in rows
            if r["text"] and (r["split"] != "train" or key(r["text"]) not in held_out)
        ]
    memes = [r["text"] for file in sorted(data.glob("harmeme/*.jsonl")) for r in read(file)]
    measured = [r["text"] for r in sets["captions"] if r["split"] != "train"] + memes
    for name in ("captions", "sbic_devtest"):
        sets[name] = without_near_copies(sets[name], measured)
    return sets


def written() -> dict[str, list[dict]]:
    """The model-written examples. One in ten is held out, together with its twins."""
    sets = {}
    for file in sorted(HERE.glob("written/**/*.*.tsv")):
        name = f"{file.parent.name}_{file.stem.replace('.', '_')}"
        sets[name] = [
            row(r["text"], name, "train" if int(key(r["family"]), 16) % 10 else "val", POLICY[r["label"]])
            for r in read(file)
        ]
    return sets


def relabel(sets: dict[str, list[dict]]) -> None:
    """Training rows that a model labelled by the policy take those labels, and join `relabelled`.

    Rows that are measured on keep their authors' labels.
    """
    labels = {r["key"]: r for r in read(HERE / "labelled/abuse.tsv")}
    changed = []
    for name, rows in sets.items():
        for r in rows if "captions" not in name else ():
            if r["split"] == "train" and (found := labels.get(key(r["text"]))):
                insult = VOTES["public"] if r.get("harassment") else 0
                r["violence"] = float(VOTES[found["violence"]])
                r["harassment"] = float(max(VOTES[found["harassment"]], insult))
                changed.append(r)
    sets["relabelled"] = changed


def without_near_copies(rows: list[dict], texts: list[str]) -> list[dict]:
    words = HashingVectorizer(ngram_range=(1, 2), binary=True, alternate_sign=False)
    nearest = (words.transform(r["text"] for r in rows) @ words.transform(texts).T).max(axis=1)
    pairs = zip(rows, nearest.toarray().ravel(), strict=True)
    return [r for r, cosine in pairs if r["split"] != "train" or cosine < NEAR_COPY]


def some(
    rows: list[dict], split: str, count: int, rng: random.Random, harmful: float | None = None
) -> list[dict]:
    """Short rows, which are like captions and cheap to train on. `harmful` is their share."""
    rows = [r for r in rows if r["split"] == split and len(r["text"].encode()) <= 220]
    if harmful is None:
        return rng.sample(rows, min(count, len(rows)))
    bad = some([r for r in rows if is_harmful(r)], split, round(harmful * count), rng)
    return bad + some([r for r in rows if not is_harmful(r)], split, count - len(bad), rng)


def is_harmful(row: dict) -> bool:
    return any(row.get(score) for score in SCORES)


def distinct(rows: list[dict]) -> list[dict]:
    """The first row of each text, with only the columns that the trainer reads."""
    first: dict[str, dict] = {}
    for r in rows:
        first.setdefault(r["text"], {c: r[c] for c in ("text", "source", "split", *SCORES) if c in r})
    return list(first.values())


def glossed(rows: list[dict], count: int, rng: random.Random) -> list[dict]:
    """Short English rows, word for word in another language. The grammar is wrong; the sense holds."""
    glossary = {entry.pop("en"): entry for entry in read(HERE / "written/glossary.tsv")}
    languages = list(glossary["the"])
    found = []
    for r in rng.sample(rows, len(rows)):
        pieces = re.findall(r"[a-z]+(?:'[a-z]+)?|[^a-z\s]+", r["text"].lower().replace("\u2019", "'"))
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
WARM_UP = {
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


def warm_up(sets: dict[str, list[dict]]) -> list[dict]:
    rng = random.Random(0)
    rows = []
    for name, (count, harmful) in WARM_UP.items():
        rows += some(sets[name], "train", count, rng, harmful)
    rows += [r for name in sets if "written" in name for r in sets[name] if r["split"] == "train"]
    return distinct(rows + glossed(to_gloss(sets), 11_000, rng))
