"""`ddp-bench run` on each of a job's nodes, which share nothing but the job's store."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from bench.common.ports import free_port
from ddp_bench.results.store.runs import runs_in
from tests.e2e.test_run import JOBS, RUN, environment, launch, stored

pytestmark = pytest.mark.slow


def on_nodes(folder, *commands, **by_node):
    """Each command's result, and its stored run if it has one."""

    def node(number):
        (own := folder / f"node{number}").mkdir()
        more = {name: str(values[number]) for name, values in by_node.items()}
        done = launch(own, *commands[number], env=environment(**more), timeout=120)
        assert done.returncode == 0 and "stopped watching" not in done.stderr, done.stderr
        return done, stored(own) if (own / "results").exists() and runs_in(
            own / "results"
        ) else None

    with ThreadPoolExecutor() as pool:
        return list(pool.map(node, range(len(commands))))


def agents(*script):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [[*torchrun, f"--node-rank={n}", JOBS / "nodes.py", *script] for n in (0, 1)]


def tasks(folder, prefixes, *script):
    """A process for each rank, as srun starts them. The store is then in rank 0."""
    size, port = len(prefixes), str(free_port())
    commands = [[*prefix, sys.executable, JOBS / "nodes.py", *script] for prefix in prefixes]
    same = {"SLURM_NTASKS": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    same = {name: [value] * size for name, value in same.items()}
    return on_nodes(folder, *commands, SLURM_PROCID=range(size), SLURM_NODEID=range(size), **same)


def missing(run):
    return " ".join(each.message for each in run.warnings if each.kind.endswith("_ranks"))


def test_the_first_node_has_the_answer_for_the_whole_job(tmp_path):
    (first, whole), (second, part) = on_nodes(tmp_path, *([*RUN, "--", *a] for a in agents("60")))
    (trial,), (pick,), (diagnosis,) = whole.trials, whole.recommendations, whole.diagnoses
    assert (trial.world_size, trial.observations[0].samples, trial.straggler_rank) == (2, 480, 1)
    assert trial.samples_per_s == pytest.approx(float(first.stdout.split()[-1]), rel=0.1)
    assert trial.data_wait_by_rank[1] > trial.data_wait_by_rank[0]
    assert trial.step_s < 0.6 * trial.observations[0].steady_batch_s
    assert pick.settings.num_workers > 2 and whole.loaders[0].nodes == (0, 1) and not missing(whole)
    assert diagnosis.findings[0].startswith("Rank 1, on node 1, holds up the job")
    assert "spent waiting at nodes.py:" in diagnosis.findings[0] and "Node 1 is " in first.stderr

    assert "Rank 1 waited for nodes.py" in second.stderr and "node0/results" in second.stderr
    assert part.trials[0].observations[0].samples == 240 and part.trials[0].step_s is None
    assert (part.recommendations, [each.kind for each in part.warnings]) == ((), ["part_of_job"])


def test_a_task_for_each_rank_whose_store_ends_with_rank_0(tmp_path):
    (_, whole), (second, _) = tasks(tmp_path, [[*RUN, "--"]] * 2, "100", "stalls")
    # Rank 0 takes the store with it at once, so the other's last seconds may not arrive.
    assert whole.trials[0].world_size == len(whole.trials[0].data_wait_by_rank) == 2
    assert 400 < whole.trials[0].observations[0].samples <= 800
    assert "c10d" not in second.stderr


def test_waiting_for_another_nodes_data_is_not_taken_for_a_pause(tmp_path):
    (_, whole), _ = on_nodes(tmp_path, *([*RUN, "--", *a] for a in agents("100", "stalls")))
    assert whole.loaders[0].paused_s < 0.6  # rank 0 waited 2.4 s for the other's data


def test_a_node_that_is_not_under_run_leaves_a_partial_answer(tmp_path):
    (_, partial), _ = tasks(tmp_path, [[*RUN, "--"], []], "30", "no-destroy")
    assert "Nothing came from rank 1" in missing(partial)
    assert partial.trials[0].step_s is None and partial.trials[0].bottleneck != "step"


def test_unequal_nodes_are_tuned_as_one_job(tmp_path):
    tune = [*RUN, "--tune", "--min-workers", "2", "--"]
    prefixes = tune, ["taskset", "--cpu-list", "0", *tune]
    (_, whole), (_, part) = tasks(tmp_path, prefixes, "300", "no-destroy")
    (pick,) = whole.recommendations
    assert pick.world_size == 2 and pick.settings.num_workers > 2 and not part.recommendations
    assert pick.settings in [trial.settings for trial in part.trials]
    assert not missing(whole)
