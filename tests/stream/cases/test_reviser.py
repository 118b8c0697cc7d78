"""The reviser, at moments that a test with real workers cannot choose."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from math import inf

import pytest

from memetag.models.assessment import Assessment
from memetag.models.bank.entry import Entry, Removal
from memetag.models.errors import BadPost
from memetag.models.judge import Judge
from memetag.models.policy import Policy
from memetag.models.post import Envelope, Source
from memetag.stream.cases import index, reviser
from memetag.stream.cases.changes import LoggedReplica
from memetag.stream.cases.findings import Finding, Kept, Standing
from memetag.stream.settings import WorkerSettings
from memetag.stream.wire.records import Record

JUDGE = Judge(model="any", policy=Policy(review={"harmful": 0.5}, block={}))
NOW = datetime.now(UTC).replace(microsecond=400)
IMAGE = "ab" * 32
PART = Finding.of(JUDGE.part(IMAGE, None, Assessment(text="words", scores={"harmful": 0.1})))
BLOCK = Entry(sha256=IMAGE, decision="block", decided_at=NOW)
WITHDRAWAL = Removal(removed=IMAGE, decided_at=NOW + timedelta(seconds=1))


@pytest.fixture
def replica():
    return LoggedReplica(WorkerSettings(), None)


def judged(offset=0, *, after_ms=0, more=()):
    at, source = (
        NOW + timedelta(milliseconds=after_ms),
        Source(topic="t", partition=0, offset=offset),
    )
    envelope = Envelope(id="post", source=source, posted_at=NOW - timedelta(seconds=9 - offset))
    kept = Kept(envelope, [], [PART, *more], None, (), False, at, None)
    id = kept.verdict(JUDGE).verdict_id
    return replace(kept, standing=Standing(id, id, at, False))


def update(replica, *lines, edited_at=inf):
    return reviser.Reviser(None, replica, None, None, lambda: JUDGE)._update(0, lines, edited_at)


def edits_among(*lines):
    """The rows of these lines, and the time of each post's edit."""
    rows = index.Index()
    for offset, kept in enumerate(lines):
        rows.add(offset, index.rows_of(kept, 0, 0, again=False))
    (block,) = rows.blocks()
    return block, index.Latest(index.namesakes_of(block, block["id"])).edits(block)


@pytest.mark.parametrize(
    ("first_ms", "edit_ms", "revised"),
    [([0], [0.1], False), ([0], [1.5], False), ([0], [1.7], True), ([0, 900], [50, 950], False)],
    ids=["the same", "the next", "the one after", "both delivered again"],
)
def test_a_revision_never_reaches_the_millisecond_of_an_edit(replica, first_ms, edit_ms, revised):
    lines = [judged(after_ms=ms) for ms in first_ms]
    block, edits = edits_among(*lines, *(judged(1, after_ms=ms) for ms in edit_ms))
    ((post, edited_at),) = edits.items()
    replica.apply(BLOCK)
    assert post == block["post"][0]
    assert bool(update(replica, *lines, edited_at=edited_at).verdict) == revised


def test_an_edit_is_revised_though_the_post_before_it_was_judged_just_after_it(replica):
    block, edits = edits_among(edit := judged(1), judged(0, after_ms=0.5))
    replica.apply(BLOCK)
    assert update(replica, edit, edited_at=edits.get(block["post"][0], inf)).verdict
    assert block["post"][1] not in edits  # which a consumer that goes by `judged_at` holds


def test_a_revision_that_may_not_have_gone_out_goes_again_with_its_id(replica):
    replica.apply(BLOCK)
    first = judged()
    begun = update(replica, first)
    lines = [first, reviser._unsent(begun).kept]
    assert update(replica, *lines).verdict == begun.verdict
    assert not update(replica, *lines, begun.line.kept)


def test_a_verdict_that_consumers_drop_as_a_repeat_does_not_stand_for_a_withdrawal(replica):
    replica.apply(BLOCK)
    first, again = judged(), judged(after_ms=5000)
    blocked = update(replica, first)
    replica.apply(WITHDRAWAL)
    lines = [first, blocked.line.kept, again]
    last = update(replica, *lines)
    assert (last.verdict.decision, last.verdict.revises) == ("allow", blocked.verdict.verdict_id)
    assert last.was_flagged and last.verdict.judged_at > again.standing.judged_at
    assert not update(replica, *lines, last.line.kept)


def test_a_repeat_that_lacks_a_link_gives_way_to_the_verdict_that_had_it(replica):
    """As when a worker is killed after the retry has been judged, but before its commit."""
    failed = Finding.of(JUDGE.part(None, None, BadPost("url_unavailable", "No answer.")))
    early, whole, again = (
        judged(after_ms=ms, more=[link]) for ms, link in ((0, failed), (3000, PART), (9000, failed))
    )
    last = update(replica, early, whole, again)
    assert [part.decision for part in last.verdict.parts] == ["allow", "allow"]
    assert last.verdict.judged_at > again.standing.judged_at
    assert not update(replica, early, whole, again, last.line.kept)


def read(replica, *places):
    for partition, offset in places:
        source = Source(topic="bank", partition=partition, offset=offset)
        key = f"{partition}/{offset}".encode()
        replica.read(Record(source=source, posted_at=NOW, key=key, value=None))


def test_a_change_is_not_missed_for_the_order_in_which_partitions_are_read(replica):
    """The last leader had read three records: the last of either partition may be the new one."""
    read(replica, (0, 0), (0, 1), (1, 0), (1, 1))
    changes, _ = replica.changes()
    assert {key for key, at in changes if at > 3} == {"0/1", "1/1"}


def test_a_bank_that_is_read_again_lists_no_change_that_it_has_lost(replica):
    read(replica, (0, 0), (0, 1), (0, 2), (0, 0))
    assert (replica.position, replica.changes()) == (1, ([("0/0", 1)], 0))
