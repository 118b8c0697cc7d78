"""Which record of the bank topic stands, and the block guard's window."""

import base64
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memetag.models.assessment import Assessment, Pdq
from memetag.models.bank.entry import Entry, Removal
from memetag.models.bank.packing import NAME
from memetag.models.post import Source
from memetag.stream.bank.replica import Decisions, Replica, inherit
from memetag.stream.block_guard import WINDOW, BlockGuard
from memetag.stream.settings import WorkerSettings
from memetag.stream.wire.records import Record

KEY, PDQ = "a" * 64, "b" * 64


def change(kind, second):
    at = datetime.fromtimestamp(second, UTC)
    if kind == "remove":
        return Removal(removed=KEY, decided_at=at)
    seen = {"pdq": PDQ, "text": "words"} if kind == "seen" else {}
    return Entry(
        sha256=KEY, decision="allow" if kind == "allow" else "block", decided_at=at, **seen
    )


def read(*values, key=KEY):
    decisions, source = Decisions(), Source(topic="bank", partition=0, offset=0)
    for value in values:
        data = value if isinstance(value, bytes | None) else value.to_bytes()
        decisions.read(Record(source=source, posted_at=None, key=key.encode(), value=data))
    return decisions


@given(st.lists(st.sampled_from(["allow", "block", "seen", "remove"]), min_size=1), st.data())
def test_the_latest_stands_in_any_order_and_a_loser_that_comes_last_is_noticed(kinds, data):
    changes = [change(kind, second) for second, kind in enumerate(kinds)]
    log = data.draw(st.permutations(changes + data.draw(st.lists(st.sampled_from(changes)))))
    decisions = read(*log)
    assert decisions.standing(KEY) == changes[-1]
    assert len(decisions.bank) == (kinds[-1] != "remove")
    assert bool(decisions.misordered) == (log[-1] != changes[-1])


@pytest.mark.parametrize(
    ("winner", "loser"), [("seen", "block"), ("remove", "seen"), ("block", "allow")]
)
def test_at_one_moment(winner, loser):
    winner, loser = change(winner, 1), change(loser, 1)
    assert read(winner, loser).standing(KEY) == read(loser, winner).standing(KEY) == winner


def test_two_moderators_at_one_moment_leave_the_same_entry_in_either_order():
    both = [change("block", 1).model_copy(update={"moderator": name}) for name in "ab"]
    assert read(*both).standing(KEY) == read(*reversed(both)).standing(KEY)


@pytest.mark.parametrize("kind", ["block", "remove"])
def test_a_record_from_the_end_of_the_calendar_is_ignored(kind):
    late = change(kind, 0).to_bytes().replace(b"1970-01-01T00:00:00Z", b"9999-12-31T23:00:00-05:00")
    assert read(change("allow", 1), late).standing(KEY) == change("allow", 1)


def test_only_a_block_inherits_what_was_seen():
    assert inherit(change("block", 2), change("seen", 1)) == change("seen", 2)
    assert inherit(change("allow", 2), change("seen", 1)) == change("allow", 2)
    assert inherit(change("block", 2), change("remove", 1)) == change("block", 2)


@pytest.mark.parametrize("had", [None, "other:" + "A" * 171 + "="])
def test_an_older_entry_takes_the_embedding_of_its_next_post_once_and_keeps_it(had):
    replica, embedding = (
        Replica(WorkerSettings(), None),
        NAME + base64.b64encode(b"x" * 64).decode(),
    )
    old = change("seen", 1).model_copy(update={"embedding": had})
    seen = Assessment(text="read anew", pdq=Pdq(hash=KEY, quality=100), embedding=embedding)
    replica.apply(old)
    (new,) = replica.completions(KEY, seen)
    assert new == old.model_copy(update={"embedding": embedding})
    assert replica.apply(new) and not replica.apply(old) and not replica.completions(KEY, seen)
    assert inherit(change("block", 2), new).embedding == embedding


def test_damage_is_ignored_and_a_tombstone_is_obeyed(caplog):
    block = change("block", 1)
    assert read(block, b"\xff", b"{}").standing(KEY) == block
    assert "Ignoring" in caplog.text
    assert len(read(block, key="c" * 64).bank) == 0
    assert read(block, None).standing(KEY) is None


def test_the_guard_holds_past_its_share_until_the_window_has_moved_on():
    guard = BlockGuard(3 / WINDOW)
    assert [guard.holds(True) for _ in range(5)] == [False, False, False, True, True]
    assert not any(guard.holds(False) for _ in range(WINDOW - 4))
    assert guard.holds(True)  # with the last three of those five
    assert not any(guard.holds(False) for _ in range(3))
    assert not guard.holds(True)


def test_the_guard_can_be_switched_off():
    guard = BlockGuard(1)
    assert not any(guard.holds(True) for _ in range(3 * WINDOW))
