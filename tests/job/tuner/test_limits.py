from dataclasses import replace

import pytest

from ddp_bench.analysis.search.online_reading import JobReading
from ddp_bench.base.records.loader_spec import LoaderSpec, RankInfo
from ddp_bench.base.records.profile import Resources
from ddp_bench.base.records.settings import Settings
from ddp_bench.job.tuner.limits import RankLimits, cores_of, most_workers_worth_starting, space_of

MB = 2**20


def rank_on(host, start_method="fork"):
    place = RankInfo(host, 0, frozenset(range(64)), 64, 10**6 * MB, 10**6 * MB)
    return RankLimits(
        spec=LoaderSpec(place, start_method=start_method),
        ranks_on_node=8,
        why_workers_fixed=None,
        may_draw_ahead=True,
        shm_spare_bytes=10**5 * MB,
        queued_batches=4,
        batch_bytes=MB,
        batch_tensors=1,
        worker_bytes=100 * MB,
        start_cpu_s=0.0 if start_method == "fork" else 2.0,
    )


@pytest.mark.parametrize(
    ("found", "max_memory", "most"),
    [
        ({"may_draw_ahead": False}, None, 2),
        ({"shm_spare_bytes": 0}, None, 2),
        ({"shm_spare_bytes": 8 * 6 * MB}, None, 5),
        ({}, 8 * 450 * MB, 4),
        ({"why_workers_fixed": "It counts."}, None, 2),
    ],
)
def test_what_bounds_a_running_jobs_workers(found, max_memory, most):
    given = Settings.of(2)
    space = space_of([replace(rank_on("node"), **found)], given, given, max_memory)
    allowed = space.at(space.workers(), depths=[2])
    assert max(each.num_workers for each in allowed if each.prefetch_factor == 2) == most
    assert all(
        each.num_workers and not (each.pin_memory or each.persistent_workers) for each in allowed
    )


@pytest.mark.parametrize("heard", [1, 3, 8])
def test_ranks_that_were_not_heard_from_still_share_their_nodes_cores(heard):
    assert cores_of([rank_on(f"node {n}") for n in range(4)] * heard) == (8, 8)


def test_workers_that_take_seconds_to_start_are_added_only_to_long_epochs():
    now = Settings.of(2)
    reading = JobReading(now, 10, 1.0, 0.01, 0.5, None, Resources(cores=2, epoch_batches=None))

    def most(start_method, epoch_batches, given=now):
        ranks = [rank_on("node", start_method)]
        return most_workers_worth_starting(ranks, given, reading, epoch_batches)

    assert (most("spawn", 20), most("spawn", 2000)) == (2.5, 52)
    assert most("fork", 20) == most("spawn", 20, Settings.of(2, persistent=True)) == float("inf")
