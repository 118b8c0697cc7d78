"""What the bank makes of copies: `python benchmarks/bank_copies.py DATA WORK [val|test]`.

One bank holds blocks of real memes and of captions drawn on templates. Then come edited copies of
the real memes, and for the drawn ones other captions, changed words and other pictures. Every image
is read by OCR. The thresholds were chosen on `val`. DATA is as for `recipes/default.sh`.
"""

import hashlib
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

from bank_images import EDITS
from bank_readings import BLOCKED, Reading, readings

from memetag.models.assessment import Assessment
from memetag.models.bank.bank import Bank
from memetag.models.bank.embedding import embed
from memetag.models.bank.entry import Entry
from memetag.models.bank.signature import Signature, hash_keys, word_keys

OUTCOMES = ("block", "review", "no match")


def assessed(reading: Reading) -> Assessment:
    features = reading.features
    vectors = [rows[0] for frame in features.with_words for rows in frame.vectors.values()]
    embedding = embed(vectors[0]) if vectors else None
    return Assessment(text=features.text, pdq=features.pdq, embedding=embedding)


def keys(seen: Assessment) -> set[str]:
    return {*word_keys(Signature.of(seen)), *hash_keys(Signature.of(seen))}


def report(all_read: Iterable[Reading]) -> None:
    bank, blocked, posts = Bank(), {}, []
    for reading in all_read:
        seen = assessed(reading)
        if reading.kind != BLOCKED:
            posts.append((reading, seen))
        elif seen.text:
            sha256 = hashlib.sha256(reading.meme.encode()).hexdigest()
            entry = Entry(sha256=sha256, decision="block", decided_at=datetime.now(UTC))
            bank.put(entry.completed(seen.pdq, seen.text, seen.embedding))
            blocked[reading.meme] = seen
    counts, keyed = defaultdict(Counter), []
    for reading, seen in posts:
        if reading.kind != "another caption" and reading.meme not in blocked:
            continue
        match, rows = bank.match("0" * 64, seen), [reading.kind]
        if reading.kind in EDITS:
            rows += ["~ all edits", f"~ all edits, {reading.meme.partition('/')[0]}"]
            if match and match.decision == "block":
                keyed.append(bool(keys(seen) & keys(blocked[reading.meme])))
        for row in rows:
            counts[row][match.decision if match else "no match"] += 1
    print(f"{len(blocked)} blocks with words")
    print(f"{'':<26}{'posts':>6}", *(f"{outcome:>14}" for outcome in OUTCOMES))
    for row, found in sorted(counts.items()):
        cells = (f"{found[each]:>7} {found[each] / found.total():>6.1%}" for each in OUTCOMES)
        print(f"{row:<26}{found.total():>6}", *cells)
    print(f"{sum(keyed)} of {len(keyed)} blocked copies share a key with their meme")


if __name__ == "__main__":
    data, work, split, *_ = *sys.argv[1:], "test"
    report(readings(Path(data), split, Path(work) / "readings"))
