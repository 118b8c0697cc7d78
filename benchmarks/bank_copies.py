"""What the bank makes of copies: `python benchmarks/bank_copies.py DATA [SAMPLE]`.

A sample of a data set's training memes is blocked, and then posted again resized and recompressed,
and with one word of its text negated.
"""

import io
import random
import re
import sys
from collections import Counter, defaultdict
from datetime import UTC, datetime
from pathlib import Path

from PIL import Image

from memetag.models.assessment import Assessment
from memetag.models.bank import Bank
from memetag.models.feedback import Feedback
from memetag.models.job import Job
from memetag.models.pipeline import Pipeline
from memetag.models.post import Content
from memetag.models.settings import ModelSettings
from memetag.trainer.datasets import read_datasets

COPIES = [(1, 70), (0.75, 70), (1.25, 40), (0.5, 50)]  # scale and JPEG quality
FLIPS = [r"not \1", r"\1n't", r"un\1", "hate"]
COMMON_WORD = re.compile(r"(?i)\b(is|are|was|can|do|like|love|good|vote|want|will|have)\b")


def copy(file: Path, scale: float, quality: int) -> bytes:
    image, buffer = Image.open(file).convert("RGB"), io.BytesIO()
    size = round(image.width * scale), round(image.height * scale)
    image.resize(size, Image.Resampling.LANCZOS).save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def main(data: Path, sample: int) -> None:
    files = [example.image for example in read_datasets([data]) if example.split == "train"]
    pipeline = Pipeline.load(ModelSettings())
    counts = defaultdict(Counter)

    def count(title: str, bank: Bank, seen: Assessment) -> None:
        match = bank.match("0" * 64, seen)
        counts[title][match.decision if match else "no match"] += 1

    for file in random.Random(1).sample(files, sample):
        images = [file.read_bytes(), *(copy(file, *how) for how in COPIES)]
        outcomes = pipeline.assess([Job(content=Content(image=image)) for image in images])
        original, *copies = (outcome.assessment for outcome in outcomes)
        bank = Bank()
        bank.put(Feedback(sha256="f" * 64, decision="block").entry(datetime.now(UTC), original))
        for (scale, quality), seen in zip(COPIES, copies, strict=True):
            count(f"{scale:.0%} size, JPEG quality {quality}", bank, seen)
        for flip in FLIPS:
            if (text := COMMON_WORD.sub(flip, original.text, count=1)) != original.text:
                count("one word negated", bank, original.model_copy(update={"text": text}))
    for title, found in counts.items():
        print(f"{title:<28}", *(f"{d} {found[d]:>3}  " for d in ("block", "review", "no match")))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 40)
