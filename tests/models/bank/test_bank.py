import random
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from memetag.models.assessment import Assessment, Pdq
from memetag.models.bank.bank import Bank
from memetag.models.bank.embedding import embed
from memetag.models.bank.entry import Entry
from memetag.models.bank.index import Index
from memetag.models.bank.signature import Signature
from memetag.models.errors import BadPost, DataError

NOON = datetime(2027, 1, 2, 12, tzinfo=UTC)
IMAGE, OTHER, HASH = "a" * 64, "b" * 64, "5c" * 32
CAPTION = "we love our neighbours\nevery single day"
PICTURE = embed(np.random.default_rng(0).normal(size=512))


def entry(decision="block", minute=0, **fields):
    defaults = {"sha256": IMAGE, "pdq": HASH if decision == "block" else None, "text": CAPTION}
    at = NOON + timedelta(minutes=minute)
    return Entry(decision=decision, decided_at=at, **defaults | fields)


def bank_of(*entries, **options):
    bank = Bank(**options)
    for one in entries:
        bank.put(one)
    return bank


def seen(text=CAPTION, bits=0, quality=100, embedding=None):
    pdq = f"{int(HASH, 16) ^ (2**bits - 1):064x}"
    return Assessment(text=text, pdq=Pdq(hash=pdq, quality=quality), embedding=embedding)


def ruling(bank, *post):
    match = bank.match(*post)
    return match and (match.decision, match.kind)


@pytest.mark.parametrize(
    ("post", "expected"),
    [
        ((IMAGE, seen("other words"), "other words"), ("block", "exact")),
        ((IMAGE, BadPost("x", "Why.")), ("block", "exact")),
        ((OTHER, seen(bits=31, quality=50)), ("block", "copy")),
        ((OTHER, seen(bits=32)), ("review", "near")),
        ((OTHER, seen(quality=49)), None),
        ((OTHER, seen("when the tests pass\non the first try")), None),
        ((OTHER, seen(CAPTION.replace("love", "hate"))), None),
        ((OTHER, seen("")), ("review", "near")),
        ((OTHER, Assessment(text=CAPTION)), None),
        ((OTHER, BadPost("x", "Why.")), None),
    ],
)
@pytest.mark.parametrize("opted_in", [False, True])
def test_what_a_block_covers(post, expected, opted_in):
    assert ruling(bank_of(entry(), block_near_matches=opted_in), *post) == expected


@pytest.mark.parametrize(
    ("post", "covered"),
    [
        ((IMAGE, seen("read otherwise")), True),
        ((IMAGE, seen(), CAPTION.replace("\n", " ")), True),
        ((IMAGE, seen("other words"), "other words"), False),
        ((OTHER, seen()), False),
        ((IMAGE, BadPost("text_too_long", "Why.")), False),
    ],
)
def test_what_an_allow_covers(post, covered):
    expected = ("allow", "exact") if covered else None
    assert ruling(bank_of(entry("allow", pdq=HASH)), *post) == expected


@pytest.mark.parametrize(("opted_in", "decision"), [(False, "review"), (True, "block")])
def test_a_listed_hash_blocks_only_by_choice(opted_in, decision):
    bank = bank_of(entry(sha256=None, text=None), block_near_matches=opted_in)
    match = bank.match(OTHER, seen(bits=4))
    assert (match.entry, match.decision, match.distance) == (f"pdq:{HASH}", decision, 4)
    assert bank.match(HASH, Assessment()) is None  # a sha256 with the same digits
    assert bank.match(OTHER, seen(bits=32)) is None
    bank.put(entry("allow", -1, sha256=OTHER))
    assert bank.match(OTHER, seen()).decision == ("review" if opted_in else "allow")


def test_an_allow_that_replaces_a_block_frees_its_copies():
    bank = bank_of(entry("block", 1), entry("allow", 2))
    assert ruling(bank, IMAGE, seen()) == ("allow", "exact")
    assert ruling(bank, OTHER, seen()) is None


def test_a_cleared_copy_stays_cleared_until_a_later_block():
    bank = bank_of(entry("block", 1), entry("allow", 2, sha256=OTHER))
    assert ruling(bank, OTHER, seen()) == ("allow", "exact")
    bank.put(entry("block", 3))
    assert ruling(bank, OTHER, seen()) == ("review", "copy")


def test_a_change_shows_in_the_next_answer_for_a_repost():
    bank = bank_of(entry(sha256=None, text=None, minute=5))
    assert ruling(bank, OTHER, seen()) == ("review", "near")
    bank.put(entry())
    assert bank.match(OTHER, seen()).entry == IMAGE
    assert bank.remove(IMAGE)
    assert ruling(bank, OTHER, seen()) == ("review", "near")
    assert not any(map(bank.remove, [IMAGE, "not a key", "z" * 64]))


def test_entries_come_back_as_they_were_put():
    signed = entry(moderator="é", labels={"target": "x"}, embedding=PICTURE)
    entries = [signed, entry(sha256=None, text=None)]
    assert list(bank_of(*entries)) == entries == [Entry.from_bytes(e.to_bytes()) for e in entries]


def test_an_entry_of_the_first_version_opens_and_one_of_a_later_is_named():
    stored = (
        f'{{"version":1,"sha256":"{IMAGE}","decision":"block","decided_at":"2027-01-02T12:00:00Z",'
        f'"moderator":"m","labels":{{"target":"x"}},"pdq":"{HASH}","text":"words","added":1}}'
    ).encode()
    assert Entry.from_bytes(stored) == entry(moderator="m", labels={"target": "x"}, text="words")
    with pytest.raises(DataError, match="later memetag"):
        Entry.from_bytes(stored.replace(b'"version":1', b'"version":2'))


def test_an_edited_copy_is_found_among_many_captions_on_its_template():
    rng, words = (
        random.Random(0),
        ["cats", "dogs", "rain", "work", "lunch", "sleep", "music", "money", "school"],
    )
    captions = (f"we love our neighbours\n{' '.join(rng.sample(words, 4))}" for _ in range(300))
    others = [entry(sha256=rng.randbytes(32).hex(), text=text) for text in captions]
    bank = bank_of(entry(embedding=PICTURE), entry(sha256=None, text=None), *others)
    edited = seen(f"Sam Porter\n{CAPTION}", bits=120, embedding=PICTURE)
    assert (ruling(bank, OTHER, edited), bank.match(OTHER, edited).entry) == (
        ("block", "copy"),
        IMAGE,
    )
    assert bank.match(OTHER, seen("lunch is at noon")).entry == f"pdq:{HASH}"
    bank.remove(IMAGE)
    assert bank.match(OTHER, edited) is None


def test_a_meme_that_is_blocked_again_and_again_is_still_found_by_its_words():
    bank = bank_of(*(entry(minute=minute, embedding=PICTURE) for minute in range(300)))
    assert ruling(bank, OTHER, seen(bits=120, embedding=PICTURE)) == ("block", "copy")


def test_a_block_of_words_with_no_known_picture_covers_no_copy():
    assert ruling(bank_of(entry(pdq=None)), OTHER, seen()) is None


def test_the_index_finds_the_hashes_that_a_full_scan_does_through_additions_and_removals():
    rng = random.Random(0)
    centres = [rng.getrandbits(256) for _ in range(8)]
    index, held, found = Index(), {}, 0
    for step in range(600):
        if held and rng.random() < 0.3:
            index.remove(held.pop(rng.choice(list(held)))[0])
        # Two bits in each piece, less a few, is the hardest case for the look-ups.
        bits = [16 * piece + bit for piece in range(16) for bit in rng.sample(range(16), 2)]
        value = rng.choice(centres) ^ sum(1 << b for b in rng.sample(bits, rng.randint(30, 32)))
        owner = b"%d" % step
        held[owner] = index.add(owner, Signature(pdq=f"{value:064x}")), value
        wanted = rng.choice(centres)
        near = set(index.near(Signature(pdq=f"{wanted:064x}")))
        assert near == {k for k, (_, value) in held.items() if (value ^ wanted).bit_count() <= 31}
        found += len(near)
    assert found > 1000
