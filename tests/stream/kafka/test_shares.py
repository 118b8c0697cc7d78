from memetag.stream.kafka.ledger import MAX_OPEN_RETRIES, Ledger, Shares

BUSY, IDLE, RETRIES = ("posts", 0), ("posts", 1), ("retries", 0)


def held(ledger):
    """The partitions that are not fetched from: at first, and ten seconds later."""
    shares = Shares(records=1000, total_bytes=100, retries_topic="retries")
    first, later = (shares.plan(ledger, {BUSY, IDLE, RETRIES}, now) for now in (0, 10))
    assert not first.paused
    assert not later.waiting
    assert first.waiting == later.paused
    return later.paused


def holding(partition, count, size=0):
    ledger = Ledger()
    for offset in range(count):
        ledger.open(partition, offset, size)
    return ledger


def test_a_partition_that_fills_a_limit_holds_up_only_itself():
    assert held(holding(BUSY, 999)) == set()
    assert held(holding(BUSY, 1000)) == held(holding(BUSY, 1, size=100)) == {BUSY}
    assert held(holding(RETRIES, MAX_OPEN_RETRIES)) == {RETRIES}


def test_bytes_are_bounded_however_many_partitions_there_are():
    assert held(holding(BUSY, 2, size=100)) == {BUSY, IDLE, RETRIES}
