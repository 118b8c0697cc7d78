"""What judging sentences across a caption and a picture catches, and what it flags wrongly.

python benchmarks/caption_spans.py DATA [--split test] [--most 1000] [--penalties 0 1 2]

A meme with two text boxes is cut in two: one box stands for the picture's words, and the other is
typed as the caption. So is each short sentence of DynaHate, at its middle. Unrelated pairs join the
words of two harmless memes.
"""

import argparse
import gzip
import json
import random
from pathlib import Path
from typing import Any

from memetag.models import pipeline as models
from memetag.models.captions import Caption
from memetag.models.job import Job
from memetag.models.settings import ModelSettings

Pair = tuple[str, str]  # the picture's words, and the caption


def pairs(data: Path, split: str, most: int) -> dict[str, list[Pair]]:
    rng = random.Random(0)

    def read(name: str) -> list[dict[str, Any]]:
        with gzip.open(data / f"{name}.jsonl.gz", "rt") as lines:
            found = [row for row in map(json.loads, lines) if row["split"] == split]
        return rng.sample(found, len(found))

    rows, sentences = read("captions/labelled"), read("text/dynahate")

    def halved(hateful: bool) -> list[Pair]:
        words = (row["text"].split() for row in sentences if bool(row["hateful"]) == hateful)
        short = ((each, len(each) // 2) for each in words if 5 <= len(each) <= 14)
        return [(" ".join(each[:half]), " ".join(each[half:])) for each, half in short][:most]

    def cut(*labels: str) -> list[Pair]:
        boxes = (row["text"].split(" / ") for row in rows if row["label"] in labels)
        return [tuple(rng.sample(both, 2)) for both in boxes if len(both) == 2][:most]

    harmless = [row["text"].replace(" / ", "\n\n") for row in rows if row["label"] == "none"]
    return {
        "Hateful sentences, cut in two": halved(True),
        "Harmless sentences, cut in two": halved(False),
        "Harmful memes, cut in two": cut("hate", "violence", "harassment"),
        "Harmless memes, cut in two": cut("none"),
        "Harmless memes, in unrelated pairs": list(
            zip(harmless[::2], harmless[1::2], strict=False)
        )[:most],
    }


def flagged(pipeline: models.Pipeline, pair: Pair, penalties: list[float]) -> list[bool]:
    """With no spans, and then with each penalty."""
    judge, caption = pipeline.judge, Caption(text=pair[1])
    picture = judge.part("0" * 64, None, pipeline.assess_words(pair[0]))
    own = pipeline.result(caption)
    alone = bool(judge.policy.flags(picture.found) or judge.policy.flags(own))
    jobs = [Job(content=span) for span in judge.spans(caption, own, [picture])]
    found = [alone]
    for penalty in penalties:
        models.SPAN_PENALTY = penalty
        outcomes = pipeline.assess(jobs) if jobs else []
        found.append(alone or any(judge.policy.flags(each.assessment) for each in outcomes))
        jobs = [
            Job(content=job.content, features=outcome.features)
            for job, outcome in zip(jobs, outcomes, strict=True)
        ]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder that has captions/ and text/.")
    parser.add_argument("--split", default="test")
    parser.add_argument("--most", type=int, default=1000)
    parser.add_argument("--penalties", type=float, nargs="+", default=[models.SPAN_PENALTY])
    given = parser.parse_args()
    pipeline = models.Pipeline.load(ModelSettings())
    columns = [
        "Pairs",
        "Rows",
        "Flagged, each by itself",
        *(f"Penalty {p:g}" for p in given.penalties),
    ]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name, some in pairs(given.data, given.split, given.most).items():
        results = [flagged(pipeline, pair, given.penalties) for pair in some]
        shares = (f"{sum(column) / len(some):.1%}" for column in zip(*results, strict=True))
        print(f"| {name} | {len(some)} | {' | '.join(shares)} |", flush=True)


if __name__ == "__main__":
    main()
