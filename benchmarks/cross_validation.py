"""The default recipe on memes that it has not seen: by folds, by source, and after a refresh.

    python benchmarks/cross_validation.py WORK [folds] [sources]

WORK is the folder that recipes/default.sh filled. Each run trains the gate and MemeTAG anew and
sets the thresholds. The text model is kept, since it is trained on none of these memes; a meme
whose words are a near-copy of one of its training rows is not measured on.
"""

import json
import random
import sys
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.metrics import roc_auc_score

from memetag.cli.output import progress
from memetag.models.bundles.bundle import Bundle
from memetag.models.encoders.clip import Clip
from memetag.models.opinion.doubts import FLAGGED_ALREADY, always_asked, doubt, is_meme
from memetag.models.pipeline import Pipeline
from memetag.models.runtime.device import Runtime
from memetag.models.settings import ModelSettings
from memetag.trainer.data.datasets import read_datasets
from memetag.trainer.data.samples import Sampler
from memetag.trainer.data.splits import folds_of, near_copies
from memetag.trainer.evaluate.evaluation import judge_examples
from memetag.trainer.settings import DEFAULT_ENCODER, TrainSettings
from memetag.trainer.train import train

FOLDS, FEEDBACK, SAME_WORDS, SENT = 5, 150, 0.8, 0.1
work = Path(sys.argv[1]).resolve()
recipe = Path(__file__).parents[1] / "recipes/default.env"
settings = TrainSettings(afresh=True, typed="", _env_file=recipe)
runtime = Runtime.choose(settings)
picture = Clip.load(DEFAULT_ENCODER, runtime).picture


def lines(name):
    return [json.loads(line) for line in (work / name).read_text().splitlines()]


def trained(name, rows, base, settings, *others):
    """A run that was stopped keeps the bundles that it made."""
    out = work / "benchmark" / base.name / name
    if not out.exists():
        (file := work / f"rows-{name}.jsonl").write_text(
            "".join(f"{json.dumps(r)}\n" for r in rows)
        )
        train([file, *others], out, base, settings, progress)
    return out


def trained_without(name, unseen, **changes):
    images = {str(sample.example.image) for sample in unseen}
    rows = [r | {"split": "train"} if r["meme"] and r["split"] == "test" else r for r in real]
    rows = [row for row in rows if row["image"] not in images]
    shipped = Bundle.open()
    return trained(name, rows, shipped, settings.model_copy(update=changes), work / "drawn.jsonl")


def judged(bundle, examples):
    pipeline = Pipeline.load(ModelSettings(model=bundle))
    return judge_examples([e for e in examples if e.where not in known_words], pipeline, progress)


def category(example):
    found = [name for name, label in example.scores.items() if label == 1]
    return found[0] if found else "none" if example.harmful is False else "borderline"


def by_score(row):
    """Text that could not be read goes to review as well, and is counted apart."""
    return bool(row.judge.policy.flags(row.assessment))


def place_in_band(row):
    """Higher is sent for a second opinion sooner."""
    policy, found = row.judge.policy, row.assessment
    if always_asked(found, policy):
        return 1
    return doubt(policy, found) if is_meme(found) else FLAGGED_ALREADY


def figures(rows):
    hate, none = ([r for r in rows if category(r.example) == c] for c in ("hate_speech", "none"))
    auroc = roc_auc_score([1] * len(hate) + [0] * len(none), [row.risk for row in hate + none])
    caught, false = (np.mean([by_score(row) for row in some]) for some in (hate, none))
    unread = np.mean([row.flagged and not by_score(row) for row in none])
    edge = sorted(map(place_in_band, none))[-1 - int(SENT * len(none))]
    reached = np.mean([row.flagged or place_in_band(row) > edge for row in hate])
    shares = " | ".join(f"{share:.1%}" for share in (caught, false, unread, reached))
    return f"{len(hate)} | {len(none)} | {auroc:.3f} | {shares}"


def table(title, groups):
    print(
        f"\n| {title} | Hate | None | AUROC | Hate flagged | None flagged | None, only unexamined |"
        f" Hate flagged or sent, when {SENT:.0%} of none is sent |"
    )
    for name, rows in groups.items():
        print(f"| {name} | {figures(rows)} |", flush=True)


real = lines("real.jsonl")
examples = [example for example in read_datasets([work / "real.jsonl"]) if example.meme]
memes = Sampler.load(runtime, progress).encode("Reading images", examples, [picture])
with_words = [sample for sample in memes if sample.features.with_words]
wordless = [sample.example for sample in memes if not sample.features.with_words]
sources = sorted({example.source for example in examples})

words = HashingVectorizer(ngram_range=(1, 2), binary=True, alternate_sign=False)
texts = words.transform(
    {r["text"] for name in ("first", "second", "texts") for r in lines(f"{name}.jsonl")}
)
known_words = set()
for start in range(0, len(with_words), 200):
    some = with_words[start : start + 200]
    nearest = (words.transform(s.frame.text for s in some) @ texts.T).max(axis=1).toarray().ravel()
    known_words |= {s.example.where for s, c in zip(some, nearest, strict=True) if c >= SAME_WORDS}
print(f"{len(known_words)} of {len(memes)} memes have words that the text model was trained on.")

if "folds" in sys.argv or not sys.argv[2:]:
    folds, rows = folds_of(with_words, picture, FOLDS), []
    for fold in range(FOLDS):
        unseen = [s for s, f in zip(with_words, folds, strict=True) if f == fold]
        bundle = trained_without(f"fold{fold}", unseen)
        rows += judged(bundle, [sample.example for sample in unseen] + wordless[fold::FOLDS])
    by_source = {s: [row for row in rows if row.example.source == s] for s in sources}
    table("Cross-validated", {"all": rows, **by_source})
    print("\n| Label | Memes | Flagged | Past the gate | With the right `labels.group` |")
    kinds = {(category(r.example), None) for r in rows}
    kinds |= {
        ("hate_speech", r.example.group) for r in rows if category(r.example) == "hate_speech"
    }
    for label, group in sorted(kinds, key=str):
        some = [
            r for r in rows if category(r.example) == label and group in (None, r.example.group)
        ]
        right = sum(r.assessment.labels.get("group", "") == r.example.group for r in some)
        print(
            f"| {label} {group or ''} | {len(some)} | {np.mean([by_score(r) for r in some]):.1%} | "
            f"{np.mean([bool(r.assessment.is_meme) for r in some]):.1%} | {right} |"
        )
    tags = [tag in r.example.keywords for r in rows for tag in r.assessment.tags]
    print(f"\n{len(tags) / len(rows):.1f} tags a meme, {np.mean(tags):.0%} among its ten keywords.")

if "sources" in sys.argv or not sys.argv[2:]:
    groups = near_copies(with_words, picture)
    other = [e for e in read_datasets([work / "drawn.jsonl"]) if e.split == "test"]
    other = [example for example in other if example.source == "drawn_captions"]
    left_out, refreshes = {}, {}
    for source in sources:
        own = {g for s, g in zip(with_words, groups, strict=True) if s.example.source == source}
        unseen = [s for s, g in zip(with_words, groups, strict=True) if g in own]
        ordinary = ",".join(settings.ordinary_sources - {source})
        base = trained_without(f"no-{source}", unseen, ordinary=ordinary)
        left_out[source] = judged(base, [e for e in examples if e.source == source])

        # Feedback says only harmful or not, and half of it is on what the bundle ranked highest.
        ranked = sorted(left_out[source], key=lambda row: -row.risk)
        ranked = [row.example for row in ranked if row.example.harmful is not None]
        rng = random.Random(0)
        given = rng.sample(ranked[: 2 * FEEDBACK], FEEDBACK // 2)
        given += rng.sample(ranked[2 * FEEDBACK :], FEEDBACK // 2)
        feedback = [{"image": str(e.image), "label": e.harmful} for e in given]
        new = trained(f"refresh-{source}", feedback, Bundle.open(base), TrainSettings())
        group_of = {s.example.where: g for s, g in zip(with_words, groups, strict=True)}
        taught = {group_of.get(example.where, -1) for example in given}
        rest = [example for example in ranked if group_of.get(example.where) not in taught]
        for name, some in ((source, rest), ("drawn captions", other)):
            for when, bundle in (("before", base), ("after", new)):
                refreshes[f"On {source}: {name}, {when}"] = judged(bundle, some)
    table("Left out of training", left_out)
    table("Refreshed", refreshes)
