"""Decisions that name an `overlay_text`, from feedback to the bank topic's records to a match."""

import hashlib
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memetag.models.assessment import Assessment, Pdq
from memetag.models.bank.entry import Removal
from memetag.models.bank.feedback import Feedback
from memetag.models.post import Source
from memetag.stream.bank.replica import Decisions, inherit
from memetag.stream.wire.records import Record

IMAGE, COPY, PDQ = "a" * 64, "c" * 64, "5c" * 32
WORDS, OTHER_WORDS = "they ruin our town every day", "lunch is at noon"
SIMILAR = WORDS.replace("ruin", "run")


def at(second):
    return datetime.fromtimestamp(second, UTC)


def decided(second, decision, overlay_text=None):
    feedback = Feedback(sha256=IMAGE, decision=decision, overlay_text=overlay_text, pdq=PDQ)
    return feedback.entry(at(second))


def removed(second, key=IMAGE):
    return Removal(removed=key, decided_at=at(second))


def read(*changes):
    decisions, source = Decisions(), Source(topic="bank", partition=0, offset=0)
    for change in changes:
        key, value = change if isinstance(change, tuple) else (change.key, change.to_bytes())
        decisions.read(Record(source=source, posted_at=None, key=key.encode(), value=value))
    return decisions


def ruling(decisions, overlay_text=None, *, image=IMAGE, ocr=""):
    seen = Assessment(text=overlay_text or ocr, pdq=Pdq(hash=PDQ, quality=100))
    match = decisions.bank.match(image, seen, overlay_text)
    return match and match.decision


def test_an_allow_of_one_caption_leaves_the_block_of_another():
    decisions = read(decided(1, "block", WORDS), decided(2, "allow", OTHER_WORDS))
    assert [ruling(decisions, words) for words in (WORDS, OTHER_WORDS)] == ["block", "allow"]


@pytest.mark.parametrize("decision", ["allow", "block"])
def test_a_decision_covers_its_caption_and_no_other(decision):
    decisions = read(decided(1, decision, WORDS))
    assert ruling(decisions, WORDS.replace(" ", "\n")) == ruling(decisions, ocr=WORDS) == decision
    assert [ruling(decisions, words) for words in (OTHER_WORDS, SIMILAR, None)] == [None] * 3


@pytest.mark.parametrize(
    ("post", "expected"),
    [
        ({"overlay_text": f"{WORDS.upper()}!"}, "block"),
        ({"overlay_text": SIMILAR}, None),
        ({"ocr": WORDS}, "block"),
        ({"ocr": SIMILAR}, "review"),
        ({"ocr": ""}, "review"),
        ({"ocr": OTHER_WORDS}, None),
    ],
)
def test_a_blocked_caption_covers_copies(post, expected):
    assert ruling(read(decided(1, "block", WORDS)), image=COPY, **post) == expected


@pytest.mark.parametrize("blank", [None, " \n", "\u200b"])
def test_a_block_of_the_bare_picture_covers_every_caption_but_one_allowed_later(blank):
    decisions = read(
        decided(2, "allow", WORDS), decided(2, "block", blank), decided(3, "allow", OTHER_WORDS)
    )
    assert [ruling(decisions, words) for words in (None, SIMILAR, WORDS)] == ["block"] * 3
    assert ruling(decisions, OTHER_WORDS) == "allow"


def test_a_block_by_a_captions_hash_covers_only_those_words_and_gives_way_to_them():
    whole, digits = decided(1, "block", WORDS), hashlib.sha256(WORDS.encode()).hexdigest()
    entry = Feedback(sha256=IMAGE, decision="block", overlay_sha256=digits, pdq=PDQ).entry(at(1))
    decisions = read(entry)
    assert list(decisions.bank) == [entry]
    for image in (IMAGE, COPY):
        assert ruling(decisions, WORDS, image=image) == "block"
        assert ruling(decisions, ocr=WORDS, image=image) == "block"
        assert not any(ruling(decisions, ocr=x, image=image) for x in (OTHER_WORDS, SIMILAR, ""))
    assert list(read(whole, entry).bank) == list(read(entry, whole).bank) == [whole]
    assert inherit(entry, whole) == whole
    assert entry.completed(None, OTHER_WORDS).with_caption(OTHER_WORDS) == entry


def test_an_allow_of_the_bare_picture_frees_no_caption():
    decisions = read(decided(1, "block", WORDS), decided(2, "allow"))
    assert (ruling(decisions, WORDS), ruling(decisions)) == ("block", "allow")


@pytest.mark.parametrize(("decision", "other"), [("block", "block"), ("allow", None)])
def test_a_version_1_entry_with_words_keeps_its_meaning(decision, other):
    stored = (
        f'{{"version":1,"sha256":"{IMAGE}","decision":"{decision}",'
        f'"decided_at":"1970-01-01T00:00:01Z","labels":{{}},"text":"{WORDS}"}}'
    ).encode()
    decisions = read((IMAGE, stored))
    assert ruling(decisions, WORDS) == ruling(decisions) == decision
    assert ruling(decisions, OTHER_WORDS) == other
    assert decisions.standing(IMAGE).to_bytes() == stored


def test_a_caption_has_its_own_key_and_a_version_that_older_workers_skip():
    entry = decided(1, "allow", " two\n words ")
    assert entry.key == f"{IMAGE}-{hashlib.sha256(b'two words').hexdigest()}"
    assert entry.to_bytes().startswith(b'{"version":2,')
    assert list(read(entry).bank) == [entry]


@pytest.mark.parametrize("key", [IMAGE, f"removed:{IMAGE}", f"forgotten:{IMAGE}"])
def test_an_images_removal_voids_earlier_captions_and_has_their_words_overwritten(key):
    old, new = decided(1, "block", WORDS), decided(3, "block", OTHER_WORDS)
    for log in ([old, new, removed(2, key)], [removed(2, key), old, new]):
        decisions = read(*log)
        assert list(decisions.bank) == [new]
        assert [decisions.standing(k) for k in decisions.misordered] == [removed(2, old.key)]


def test_a_listed_hashs_removal_leaves_an_image_with_the_same_digits():
    assert ruling(read(decided(1, "block", WORDS), removed(2, f"pdq:{IMAGE}")), WORDS) == "block"


@settings(derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["allow", "block", "remove"]),
            st.sampled_from([None, WORDS, OTHER_WORDS]),
        )
    ),
    st.data(),
)
def test_any_order_and_compaction_leave_the_same_bank(steps, data):
    log, expected = [], {}
    for second, (kind, words) in enumerate(steps):
        if kind != "remove":
            expected[words] = decided(second, kind, words)
            log.append(expected[words])
        elif words:
            expected.pop(words, None)
            log.append(removed(second, decided(0, "block", words).key))
        else:
            expected.clear()
            log += [removed(second), removed(second, f"removed:{IMAGE}")]
    log = data.draw(st.permutations(log))
    decisions = read(*log)
    repaired = [*log, *map(decisions.standing, decisions.misordered)]
    restarted = read(*{change.key: change for change in repaired}.values())
    for bank in (decisions.bank, restarted.bank):
        assert {entry.key: entry for entry in bank} == {e.key: e for e in expected.values()}
