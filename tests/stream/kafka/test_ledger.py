from hypothesis import given, settings
from hypothesis import strategies as st

from memetag.stream.kafka.ledger import Ledger

PARTITION = ("posts", 0)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 60), unique=True, min_size=1))
def test_only_the_finished_prefix_is_committed_whatever_the_order_and_the_gaps(finishing_order):
    ledger = Ledger()
    tickets = {offset: ledger.open(PARTITION, offset, 10) for offset in sorted(finishing_order)}
    for count, offset in enumerate(finishing_order, 1):
        ledger.finish(tickets[offset])
        first_open = min(finishing_order[count:], default=99)
        prefix = [done + 1 for done in finishing_order[:count] if done < first_open]
        assert ledger.uncommitted.get(PARTITION) == max(prefix, default=None)
    assert (ledger.open_bytes, ledger.open_records.total(), ledger.unfinished()) == (0, 0, [])


def test_what_finishes_during_a_commit_is_left_for_the_next():
    ledger = Ledger()
    first, second = ledger.open(PARTITION, 0), ledger.open(PARTITION, 1)
    ledger.finish(first)
    committing = dict(ledger.uncommitted)
    ledger.finish(second)
    ledger.committed(committing)
    assert ledger.uncommitted == {PARTITION: 2}
