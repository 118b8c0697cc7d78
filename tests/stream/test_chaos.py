"""The chaos benchmark, cut short."""

import kafka_chaos
from kafka_rig import Rig

from memetag.local import stack as local


def test_no_post_is_lost_under_each_kind_of_fault(cache_dir, stand_in):
    with local.running(cache_dir) as own, Rig(own, environment=stand_in) as rig:
        report = kafka_chaos.run(rig, 1000, kafka_chaos.FAULTS)
    assert report.passed and report.killed_between_parts == 1, report


def test_the_run_fails_if_offsets_are_committed_early(rig):
    rig.environment["STAND_IN_COMMITS_EARLY"] = "1"
    report = kafka_chaos.run(rig, 900, ["sigkill", "sigkill"])
    assert report.committed_early > 0
    assert not report.passed
