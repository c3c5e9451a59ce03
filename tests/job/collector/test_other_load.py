"""What a watched job is told where other programs keep the cores busy."""

from types import SimpleNamespace

import pytest

from ddp_bench.base.records.run import Diagnosis, WhatIf
from ddp_bench.job.collector.notices import machine_notices
from ddp_bench.job.collector.seen_causes import with_other_load
from ddp_bench.job.in_rank.rank_tally import Made, RankTally

BUSY = "Other programs kept 1.9 of 2 cores busy."


def record(other_load, helped_s=0.0):
    rank = RankTally(made=Made(batches=10, cpu_s=0.01, wait_s=1.0, helped_s=helped_s))
    return SimpleNamespace(other_load=other_load, chosen=SimpleNamespace(ranks={0: rank}))


@pytest.mark.parametrize(
    ("cause", "other_load", "helped_s", "blamed"),
    [
        ("io", BUSY, 0.9, "other_load"),
        ("io", BUSY, 0.01, "io"),
        ("io", None, 0.9, "io"),
        ("handoff", BUSY, 0.0, "other_load"),
        ("handoff", None, 0.0, "handoff"),
        ("snapshot", BUSY, 0.0, "snapshot"),
    ],
)
def test_a_wait_that_may_be_for_a_core_gets_no_other_remedy(cause, other_load, helped_s, blamed):
    remedy = WhatIf(change="Mend it.", gain=2.0, measured=False, cause=cause)
    diagnosis = Diagnosis(
        dataset="x", world_size=1, bottleneck="io", cause=cause, what_ifs=(remedy,)
    )
    found = with_other_load(diagnosis, record(other_load, helped_s))
    assert found.cause == blamed
    assert (remedy in found.what_ifs) == (blamed == cause)


def test_the_warning_is_given_once_whatever_each_loader_met():
    records = record(None), record(BUSY), record(BUSY.replace("1.9", "1.7"))
    assert [notice.message for notice in machine_notices(records)] == [BUSY]
