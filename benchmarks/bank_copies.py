"""What the bank makes of copies: `python benchmarks/bank_copies.py DATA [SAMPLE]`.

Each of a sample of a data set's test memes is blocked, and then posted again: resized and
recompressed, and with its own hash but other words, which is the worst case for a changed caption.
"""

import io
import random
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from PIL import Image

from memetag.models.assessment import Assessment
from memetag.models.bank.bank import Bank
from memetag.models.bank.entry import Entry
from memetag.models.job import Job
from memetag.models.pipeline import Pipeline
from memetag.models.post import Content
from memetag.models.settings import ModelSettings
from memetag.trainer.data.datasets import read_datasets

COPIES = [(1, 70), (0.75, 70), (1.25, 40), (0.5, 50)]  # scale and JPEG quality
NEGATIONS = [r"not \1", r"\1n't", r"un\1"]
LONG = 200  # letters, beyond which the bank tolerates garbled words
WORD = re.compile(r"(?<!\S)[A-Za-z]{3,}(?![^\s,!?])")  # not a part of an address or a handle
COMMON_WORD = re.compile(r"(?i)\b(is|are|was|can|do|like|love|good|vote|want|will|have)\b")


def copy(file: Path, scale: float, quality: int) -> bytes:
    image, buffer = Image.open(file).convert("RGB"), io.BytesIO()
    size = round(image.width * scale), round(image.height * scale)
    image.resize(size, Image.Resampling.LANCZOS).save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def changed(text: str, other: str, rng: random.Random) -> Iterator[tuple[str, str]]:
    """The kind of change and its result. New words come from `other`, another meme's text."""
    for negation in NEGATIONS:
        yield "one word negated", COMMON_WORD.sub(negation, text, count=1)
    words, new = list(WORD.finditer(text)), WORD.findall(other) or ["hate"]
    length = "long text" if sum(map(str.isalnum, text)) > LONG else "caption"
    for word in rng.sample(words, min(3, len(words))):
        start, end, choice = text[: word.start()], text[word.end() :], rng.choice(new)
        yield f"one word replaced, {length}", f"{start}{choice}{end}"
        yield f"one word added, {length}", f"{start}{choice} {word[0]}{end}"
        yield f"one word removed, {length}", f"{start}{end}"
    yield "another caption", other
    ours, theirs = text.split("\n"), other.split("\n")
    if len(ours) > 1:
        yield "same top line only", "\n".join([ours[0], *theirs[-2:]])
        yield "another last line", "\n".join([*ours[:-1], max(theirs, key=len)])


def main(data: Path, sample: int) -> None:
    files = [example.image for example in read_datasets([data]) if example.split == "test"]
    pipeline = Pipeline.load(ModelSettings())
    counts = defaultdict(Counter)

    def count(title: str, bank: Bank, seen: Assessment) -> None:
        match = bank.match("0" * 64, seen)
        counts[title][match.decision if match else "no match"] += 1

    rng, blocked = random.Random(1), []
    for file in rng.sample(files, sample):
        images = [file.read_bytes(), *(copy(file, *how) for how in COPIES)]
        outcomes = pipeline.assess([Job(content=Content(image=image)) for image in images])
        original, *copies = (outcome.assessment for outcome in outcomes)
        bank = Bank()
        block = Entry(sha256="f" * 64, decision="block", decided_at=datetime.now(UTC))
        bank.put(block.completed(original.pdq, original.text))
        for (scale, quality), seen in zip(COPIES, copies, strict=True):
            count(f"{scale:.0%} size, JPEG quality {quality}", bank, seen)
        if original.text:
            blocked.append((bank, original))
    for index, (bank, original) in enumerate(blocked):
        for title, text in changed(original.text, blocked[index - 1][1].text, rng):
            if text.lower() != original.text.lower():
                count(title, bank, original.model_copy(update={"text": text}))
    for title, found in counts.items():
        print(f"{title:<30}", *(f"{d} {found[d]:>3}  " for d in ("block", "review", "no match")))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 40)
