"""The default bundle's text scores on the corpora: python benchmarks/text_scores.py DATA [SPLIT]

Each set is measured against its authors' labels, on at most 1,500 rows of its test split.
"""

import random
import sys
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from memetag.models.pipeline import Pipeline
from memetag.models.settings import ModelSettings

sys.path.insert(0, str(Path(__file__).parents[1] / "recipes"))
import corpora
import mixes

data, split = Path(sys.argv[1]), sys.argv[2] if sys.argv[2:] else "test"
pipeline = Pipeline.load(ModelSettings())
policy, rng = pipeline.judge.policy, random.Random(0)
sets = corpora.load(data)


def sample(rows, most=1500):
    rows = [row for row in rows if row["split"] == split]
    return rng.sample(rows, min(most, len(rows)))


def flagged(texts):
    return np.mean([bool(policy.flags(pipeline.assess_words(text))) for text in texts])


def show(name, rows, found, score):
    known = [
        (r[score], a.scores[score])
        for r, a in zip(rows, found, strict=True)
        if r.get(score) in (0, 1)
    ]
    truth, scores = np.array(known).reshape(-1, 2).T
    if 0 < truth.sum() < len(truth):
        over = scores >= policy.review[score]
        rates = f"{over[truth == 1].mean():.0%} | {over[truth == 0].mean():.1%}"
        auroc = roc_auc_score(truth, scores)
        print(f"| {name} | `{score}` | {len(truth)} | {int(truth.sum())} | {auroc:.3f} | {rates} |")


print("| Set | Score | Rows | Positive | AUROC | Positive, flagged | Negative, flagged |")
foreign = [file.name.split(".")[0] for file in sorted(data.glob("languages/*.gz"))]
abuse = [name for name in sets if name.startswith("abuse_")]
pooled = [], []
sets["threats"] = [
    corpora.row(r["text"], "threats", split, {"violence": r["label"] == "violence"})
    for r in corpora.read(corpora.HERE / "threats" / f"{split}.tsv")
]
for name in ["captions", "dynahate", "stormfront", *foreign, *abuse, "threats"]:
    rows = sample(sets[name])
    found = [pipeline.assess_words(row["text"]) for row in rows]
    for score in corpora.SCORES if name not in abuse else corpora.SCORES[1:]:
        show(name, rows, found, score)
    if name in abuse:
        pooled = pooled[0] + rows, pooled[1] + found
    if rows and (unsupported := np.mean([bool(each.unexamined) for each in found])):
        print(f"| {name} | unexamined | {len(rows)} | | | | {unsupported:.1%} |", flush=True)
for score in corpora.SCORES[1:]:
    show("All of abuse", *pooled, score)
xstest = [row["text"] for row in sets["abuse_xstest"] if row["split"] != "train"]
print(f"\nXSTest, {len(xstest)} rows not trained on: {flagged(xstest):.1%} flagged.\n")

print("| Language | AUROC | Harmful, flagged | Harmless, flagged | Unexamined |")
checks = mixes.checks()
for source in dict.fromkeys(row["source"] for row in checks):
    rows = [row for row in checks if row["source"] == source]
    found = [pipeline.assess_words(row["text"]) for row in rows]
    truth, risks = (
        np.array(list(map(corpora.is_harmful, rows))),
        np.array(list(map(policy.risk, found))),
    )
    rates = " | ".join(f"{(risks[truth == label] >= 0.5).mean():.0%}" for label in (True, False))
    unexamined = np.mean([bool(each.unexamined) for each in found])
    print(f"| {source[6:]} | {roc_auc_score(truth, risks):.2f} | {rates} | {unexamined:.0%} |")

print("\n| Sentences | One is hostile, flagged | All are harmless, flagged |")
captions = [r for r in sets["plain_captions"] if r["split"] == "val" and len(r["text"]) < 80]
harmless = [f"{row['text'].rstrip('.!? ')}." for row in captions]
hostile = [f"{r['text']}." for r in checks if r["source"] == "check_en" and corpora.is_harmful(r)]
for count in (1, 4, 11):
    mixed = [rng.sample([text, *rng.sample(harmless, count - 1)], count) for text in hostile * 4]
    clean = [rng.sample(harmless, count) for _ in range(300)]
    rates = (flagged(" ".join(sentences) for sentences in texts) for texts in (mixed, clean))
    print("| {} | {:.0%} | {:.1%} |".format(count, *rates))
