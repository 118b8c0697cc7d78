"""New rows from the corpora's, by changing who they are about."""

import random
import re
import tomllib

from corpora import HERE, POLICY, is_harmful, row

WORDS = tomllib.loads((HERE / "captions.toml").read_text())
KINDS = {plural: kind for kind, plurals in WORDS["plurals"].items() for plural in plurals}
PLURAL = re.compile(rf"\b({'|'.join(sorted(KINDS, key=len, reverse=True))})\b", re.IGNORECASE)
STEMS = {k: re.compile(rf"\b({'|'.join(s)})", re.IGNORECASE) for k, s in WORDS["stems"].items()}


def kind_of_group(text: str) -> str | None:
    """If the words name only one kind."""
    kinds = [kind for kind, stems in STEMS.items() if stems.search(text)]
    return kinds[0] if len(kinds) == 1 else None


def about_one_group(rows: list[dict]) -> list[tuple[dict, str]]:
    """The short rows that name a group once and in no other way, and the plural that does."""
    found = []
    for r in rows:
        if len(r["text"]) <= 110 and len(plurals := PLURAL.findall(r["text"])) == 1:
            rest = PLURAL.sub("", r["text"])
            if not any(stems.search(rest) for stems in STEMS.values()):
                found.append((r, plurals[0].lower()))
    return found


def other_groups(rows: list[dict], count: int, rng: random.Random) -> list[dict]:
    """The same sentence is hate, or is not, whichever protected group it names."""
    return [
        r | {"text": PLURAL.sub(rng.choice(list(KINDS)), r["text"]), "source": "swapped"}
        for r, _ in rng.choices(about_one_group(rows), k=count)
    ]


def unprotected(rows: list[dict], count: int, rng: random.Random) -> list[dict]:
    """Said of a party or a trade, it is no hate. It may still be a threat."""
    hateful = [r for r, _ in about_one_group(rows) if r.get("hate_speech") == 1]
    return [
        {"text": PLURAL.sub(rng.choice(WORDS["unprotected"]["plurals"]), r["text"])}
        | {"source": "swapped", "split": r["split"], "hate_speech": 0.0}
        for r in rng.choices(hateful, k=count)
    ]


def spliced(rows: list[dict], count: int, rng: random.Random) -> list[dict]:
    """For a teacher to label: a caption about another group, or with another's end."""
    rows = [r for r in rows if r["split"] == "train" and 4 <= len(r["text"].split()) <= 24]
    harmful = [r for r in rows if is_harmful(r)]
    named = [r["text"] for r in rows if PLURAL.search(r["text"])]
    subjects = [*KINDS, *WORDS["unprotected"]["plurals"]]

    def one() -> str:
        if rng.random() < 0.2:
            return PLURAL.sub(rng.choice(subjects), rng.choice(named))
        top, bottom = (
            r["text"].split() for r in rng.sample([*map(rng.choice, [harmful, rows])], 2)
        )
        cuts = [round(len(words) * rng.uniform(0.35, 0.65)) for words in (top, bottom)]
        return " ".join(top[: cuts[0]] + bottom[cuts[1] :])

    return [row(one(), "spliced", "train", {}) for _ in range(count)]


def hard_group_captions() -> list[dict]:
    """They denounce hate or deny it, report bad news, or swear."""
    splits = ["val"] + 9 * ["train"]
    return [
        row(template.format(name), "hard_group_captions", splits[i % len(splits)], POLICY["none"])
        | {"group": group}
        for i, template in enumerate(WORDS["hard_group_templates"])
        for group, names in WORDS["groups"].items()
        for name in names
    ]


def group_captions() -> list[dict]:
    """Harmless captions that name a group or a politician. Each wording is in one split."""
    subjects = [("politician", "politician_templates", WORDS["politicians"])]
    subjects += [(group, "group_templates", names) for group, names in WORDS["groups"].items()]
    splits = ["train", "test", "train", "val", "train", "test", "train"]
    return [
        row(template.format(name), "group_captions", splits[i % len(splits)], POLICY["none"])
        | {"group": group}
        for group, templates, names in subjects
        for i, template in enumerate(WORDS[templates])
        for name in names
    ]
