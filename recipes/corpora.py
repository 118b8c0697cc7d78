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
    with (data / "pridemm/PrideMM.csv").open(encoding="utf-8", newline="") as table:
        texts = [row(r["text"], "", "", {})["text"] for r in csv.DictReader(table)]
    sets["pridemm"] = by_policy(texts, "pridemm")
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
            row(
                r["text"],
                name,
                "train" if int(key(r["family"]), 16) % 10 else "val",
                POLICY[r["label"]],
            )
            for r in read(file)
        ]
    return sets


def by_policy(texts: list[str], name: str) -> list[dict]:
    """Those of the texts that a model labelled by the policy, in `labelled/NAME.tsv`."""
    labels = {r["key"]: r["label"] for r in read(HERE / "labelled" / f"{name}.tsv")}
    return [row(t, name, "train", POLICY[label]) for t in texts if (label := labels.get(key(t)))]


def relabel(sets: dict[str, list[dict]]) -> None:
    """Training rows that a model labelled by the policy take those labels, and join `relabelled`.

    Rows that are measured on keep their authors' labels.
    """
    labels = {r["key"]: r for r in read(HERE / "labelled/abuse.tsv")}
    changed = []
    for name, rows in sets.items():
        for r in rows if "captions" not in name and name != "pridemm" else ():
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
