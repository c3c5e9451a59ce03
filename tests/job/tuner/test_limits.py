from dataclasses import replace

import pytest
from ddp_bench.job.tuner.rank_reports import RankReports

from ddp_bench.analysis.search.online_reading import JobReading
from ddp_bench.base.records.profile import Resources
from ddp_bench.base.records.settings import Settings
from ddp_bench.job.tuner.limits import cores_of, most_workers_worth_starting, rank_limits
from ddp_bench.loader.hooks.costs import BatchCosts
from ddp_bench.loader.resizable.control import LoaderControl

LAUNCHERS = {
    "LOCAL_WORLD_SIZE": "8",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "8",
    "MPI_LOCALNRANKS": "8",
    "SLURM_STEP_TASKS_PER_NODE": "8(x2),4",
}


def rank_on(host, start_method="fork"):
    control = LoaderControl(Settings.of(2), BatchCosts())
    control.start_method = start_method
    limits = rank_limits(control, None, 1, ranks_on_node=8)
    place = replace(
        limits.spec.place, host=host, affinity=frozenset(range(64)), cores=64, quotas=()
    )
    return replace(limits, spec=replace(limits.spec, place=place))


@pytest.mark.parametrize("variable", LAUNCHERS)
def test_each_launcher_tells_of_the_nodes_ranks(variable, monkeypatch):
    assert RankReports("loader").ranks_on_node() == 1
    monkeypatch.setenv(variable, LAUNCHERS[variable])
    assert RankReports("loader").ranks_on_node() == 8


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
