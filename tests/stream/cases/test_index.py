"""The window's index, at sizes that fill its blocks."""

import random
from datetime import UTC, datetime, timedelta

import numpy as np

from memetag.models.assessment import Assessment, Pdq
from memetag.models.bank.entry import Entry
from memetag.models.bank.signature import mirrored
from memetag.models.judge import Judge
from memetag.models.policy import Policy
from memetag.models.post import Envelope
from memetag.stream.cases import index
from memetag.stream.cases.findings import Finding, Kept, Standing

JUDGE = Judge(model="any", policy=Policy(review={"harmful": 0.5}, block={}))
NOW = datetime.now(UTC)
WORDS = "nobody in this town has ever seen a garden like yours"
rng = random.Random(0)


def digits():
    return rng.randbytes(32).hex()


def kept(text, pdq=None, stored=None, *, at=NOW):
    others = (Pdq(hash=stored, quality=100),) if stored else ()
    found = Assessment(text=text, pdq=Pdq(hash=pdq or digits(), quality=100, stored=others))
    part = Finding.of(JUDGE.part(digits(), None, found))
    standing = Standing("id", "id", at, False)
    return Kept(Envelope(id=digits()), [], [part], None, (), False, at, standing)


def filled(posts):
    rows = index.Index()
    for offset, post in enumerate(posts):
        rows.add(offset, index.rows_of(post, 0, 0, again=False))
    return rows


def test_a_block_finds_what_the_bank_could_match_and_little_else(monkeypatch):
    monkeypatch.setattr(index, "_BLOCK_ROWS", 64)
    pdq = digits()
    near = [
        kept(f"12:30\n{WORDS.replace('garden', 'gardcn')}\nLike  Share"),
        kept("", mirrored(pdq)),
        kept("", stored=pdq),
        kept("", f"{int(pdq, 16) ^ (2**31 - 1):064x}"),
    ]
    far = [
        kept("", f"{int(pdq, 16) ^ (2**32 - 1):064x}"),
        kept("a town with no garden is a desert"),
    ]
    posts = [*near[:2], *far, *(kept(digits()) for _ in range(300)), *near[2:]]
    entry = Entry(sha256=digits(), decision="block", decided_at=NOW, pdq=pdq, text=WORDS)
    probe = index.Probe.of(entry.key, entry)
    found = [rows[index.Columns(rows).near(probe)] for rows in filled(posts).blocks()]
    assert len(found) == 5
    assert [posts[offset] for offset in np.concatenate(found)["offset"]] == near


def test_old_blocks_go(monkeypatch):
    monkeypatch.setattr(index, "_BLOCK_ROWS", 4)
    rows = filled(kept("words", at=NOW + timedelta(hours=n)) for n in range(10))
    rows.expire((NOW + timedelta(hours=5)).timestamp())
    assert np.concatenate([*rows.blocks()])["offset"].tolist() == [4, 5, 6, 7, 8, 9]
    assert len(rows) == 6


def test_a_posts_lines_stay_together():
    posts = [kept("words") for _ in range(10)]
    (rows,) = filled(posts + posts[::-1]).blocks()
    groups = index.by_post(index.places_of(rows, np.sort(rows["post"][1:10])), 4)
    assert [sorted(group["offset"]) for group in groups] == [
        [1, 2, 3, 4, 15, 16, 17, 18],
        [5, 6, 7, 8, 11, 12, 13, 14],
        [9, 10],
    ]
