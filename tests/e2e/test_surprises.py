"""The right answer for jobs whose trouble is easily taken for something else."""

import json
import random
import sys
import textwrap
import time

import pytest
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ddp_bench import autotune
from tests.e2e.running import program
from tests.e2e.test_run import JOBS, RUN, launch, line, stored, watch

pytestmark = pytest.mark.slow

SCRIPT = "surprises.py"
TORCHRUN = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    watch(
        folder := tmp_path_factory.mktemp("causes"), "--", sys.executable, JOBS / SCRIPT, "causes"
    )
    return folder


def about(records, mark):
    return next(each for each in records if each.loader == line(SCRIPT, mark))


@pytest.mark.parametrize("mark", ["thread", "child"])
def test_work_in_a_helper_is_cpu_work_and_not_storage(folder, mark):
    found = about(stored(folder).diagnoses, mark)
    stage = found.breakdown.stages[0]
    assert stage.cpu_seconds_per_sample > 0.005  # the thread that waits uses about a tenth of that
    # Beside other tests, a helper may spend much of its time waiting for a core.
    if stage.cpu_seconds_per_sample > 0.7 * stage.seconds_per_sample:
        assert (found.bottleneck, found.cause) == ("cpu", "cpu")


def test_a_stateful_loaders_snapshots_are_named(folder):
    found = about(stored(folder).diagnoses, "snapshot")
    assert found.cause == "snapshot" and "snapshot_every_n_steps" in found.remedies[0]


def test_time_in_a_subclasss_own_loop_is_not_taken_for_handoff(folder):
    found = about(stored(folder).diagnoses, "subclass")
    assert (found.cause, found.where) == ("wrapper", line(SCRIPT, "mixes"))


def test_remote_reads_get_code_that_fetches_in_threads(folder):
    what_ifs = about(stored(folder).diagnoses, "remote").what_ifs
    (advice,) = (each for each in what_ifs if each.kind == "fetch_in_threads")
    scope = {}
    exec(f"class Numbers(list):\n{textwrap.indent(advice.code, '    ')}", scope)
    assert scope["Numbers"]([5, 6, 7]).__getitems__([2, 0]) == [7, 5]
    assert 1.2 < advice.gain <= 2  # a batch has two samples


def test_recommend_repeats_the_advice_of_run(folder):
    advised = about(stored(folder).recommendations, "remote")
    printed = json.loads(program("recommend", "--json", cwd=folder, fork=True)[0])
    (again,) = (each for each in printed["recommendations"] if each["loader"] == advised.loader)
    assert again["predicted"]
    assert again["settings"]["num_workers"] == advised.settings.num_workers > 1


def test_a_loop_that_replays_a_captured_step_is_training(tmp_path):
    run = watch(tmp_path, "--steps", "20", "--", sys.executable, JOBS / SCRIPT, "replayed_graph")
    assert [(each.purpose, each.batches) for each in run.loaders] == [("training", 20)]


def test_the_rank_that_ran_out_of_batches_is_named(tmp_path):
    job = *TORCHRUN, "--nproc-per-node=2", JOBS / SCRIPT, "uneven_ranks"
    assert launch(tmp_path, *RUN, "--", *job).returncode
    (warning,) = (each for each in stored(tmp_path).warnings if each.kind == "uneven_steps")
    assert "rank 1 ran out" in warning.message.lower()


class ShuffledApart(IterableDataset):
    """Each worker shuffles with its own seed before it takes its share."""

    def __iter__(self):
        order, worker = random.sample(range(96), 96), get_worker_info()
        for number in order[worker.id :: worker.num_workers] if worker else order:
            time.sleep(0.003)
            yield number


def test_autotune_adds_no_workers_that_would_repeat_samples():
    settings = autotune(ShuffledApart(), batch_size=4, step_time=0.002, cache=False)
    samples = [int(each) for batch in DataLoader(ShuffledApart(), 4, **settings) for each in batch]
    assert sorted(samples) == list(range(96))


class Hoarding(IterableDataset):
    def __iter__(self):
        kept, worker = [], get_worker_info()
        for number in range(worker.id, 10**5, worker.num_workers) if worker else range(10**5):
            time.sleep(0.01)
            kept.append(bytes([1]) * (200_000 + number % 2))
            yield number


def test_autotune_adds_no_workers_while_their_memory_still_grows():
    settings = autotune(Hoarding(), batch_size=4, step_time=0.002, budget=9, cache=False)
    assert settings["num_workers"] <= 1
    assert "memory_growth" in {each.kind for each in settings.report.warnings}


AUDITED = """
import sys, torch
from accelerate.data_loader import prepare_data_loader
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, DistributedSampler

torch.distributed.init_process_group("gloo")
data, rank = range(64), torch.distributed.get_rank()
if sys.argv[1] == "tensor parallel":
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    train = DataLoader(data, 4, sampler=DistributedSampler(data, num_replicas=1, rank=0))
else:
    train = DataLoader(data, 4, sampler=DistributedSampler(data))
if sys.argv[1] == "sharded twice":
    train = prepare_data_loader(train, torch.device("cpu"), 2, rank)
if sys.argv[1] == "second loader":
    train_texts = DataLoader(range(32), 4)
    train = zip(train, train_texts)
weight = torch.nn.Parameter(torch.zeros(1))
optimizer = torch.optim.SGD([weight], lr=0.0)
for _ in train:
    weight.sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("job", "status", "says"),
    [
        ("tensor parallel", 0, "group"),
        ("sharded twice", 1, "error missing"),
        ("second loader", 1, "may feed the training too"),
    ],
)
def test_the_audit_sees_how_the_data_is_really_split(tmp_path, job, status, says):
    (script := tmp_path / "job.py").write_text(AUDITED)
    command = "--", *TORCHRUN, "--nproc-per-node=2", script, job
    strict = ["--strict"] * (job == "second loader")
    assert says in " ".join(program("audit", *strict, *command, status=status)[0].split())
