import os

import pytest

from ddp_bench.base.process import launchers


@pytest.fixture
def environment(monkeypatch):
    def use(**variables):
        monkeypatch.setattr(os, "environ", {f"SLURM_{k}": str(v) for k, v in variables.items()})

    return use


@pytest.mark.parametrize(
    ("variables", "tasks"),
    [
        ({}, 1),
        ({"NTASKS": 16, "PROCID": 0}, 1),  # the batch script itself
        ({"NTASKS": 16, "STEP_ID": 0, "STEP_NUM_TASKS": 1}, 1),
        ({"NTASKS": 16, "STEP_ID": 0, "STEP_NUM_TASKS": 16, "PTY_PORT": 4000}, 1),
        ({"NTASKS": 16, "STEP_ID": 0, "STEP_NUM_TASKS": 16}, 16),
    ],
)
def test_only_tasks_that_srun_started_together_count(environment, variables, tasks):
    environment(**variables)
    assert launchers.slurm_task_count() == tasks


@pytest.mark.parametrize(
    ("hosts", "first"), [("gpu[03-05]", "gpu03"), ("a,b[1-2]", "a"), ("r[1,4]n[08-09]", "r1n08")]
)
def test_a_task_gets_the_variables_of_a_torchrun_rank(environment, hosts, first):
    shape = {"STEP_NUM_TASKS": 20, "STEP_TASKS_PER_NODE": "8(x2),4", "STEP_NODELIST": hosts}
    environment(PROCID=17, LOCALID=1, NODEID=2, JOB_ID=1, STEP_ID=0, **shape)
    assert launchers.slurm_rank_variables() == {
        "RANK": "17",
        "WORLD_SIZE": "20",
        "LOCAL_RANK": "1",
        "LOCAL_WORLD_SIZE": "4",
        "GROUP_RANK": "2",
        "MASTER_ADDR": first,
        "MASTER_PORT": "20031",
    }


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ({}, None),
        ({"LOCAL_WORLD_SIZE": ""}, None),
        ({"LOCAL_WORLD_SIZE": "8"}, 8),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 8),
        ({"MPI_LOCALNRANKS": "8"}, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2),4", "SLURM_NODEID": "1"}, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2),4", "SLURM_NODEID": "2"}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "LOCAL_WORLD_SIZE": "8"}, 8),  # srun torchrun
        ({"SLURM_TASKS_PER_NODE": "8"}, None),  # the batch script itself
    ],
)
def test_each_launcher_says_how_many_ranks_are_on_this_node(monkeypatch, variables, ranks):
    monkeypatch.setattr(os, "environ", variables)
    assert launchers.ranks_on_node() == ranks
