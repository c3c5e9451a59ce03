"""What `autotune` does before and after it measures. A recorder stands in for the measuring."""

import io
import json
import logging
import multiprocessing
import os
import pickle
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from ddp_bench import autotune
from ddp_bench.base.records.run import Notice
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.telemetry.limits import usable_cores
from ddp_bench.loader.safety.describe import describe
from ddp_bench.trials.engine import autotuning, single_reader
from ddp_bench.trials.engine.answers import as_given
from ddp_bench.trials.ranks import control_group
from tests.e2e.faults import Items
from tests.e2e.running import finish, start

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture
def tunings(monkeypatch, tmp_path):
    """Each request that reached the engine, with its ranks. The answer is always four workers."""
    asked = []

    def measure_and_pick(request, ranks, deadline):
        asked.append((request, ranks.size))
        answer = as_given(request, ranks.size, Notice(kind="test", message="Recorded."))
        return {**answer, "settings": Settings.of(4).model_dump()}, True

    for module in (autotuning, single_reader):  # imported later, it would keep this one for good
        monkeypatch.setattr(module, "measure_and_pick", measure_and_pick)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return asked


class Rows(IterableDataset):
    """Its behaviour is in the environment, where no key can see it."""

    def __iter__(self):
        info = get_worker_info() if os.environ["SHARDED"] == "yes" else None
        for row in range(100)[info.id :: info.num_workers] if info else range(100):
            time.sleep(float(os.environ["WAIT"]))
            yield row


@pytest.mark.parametrize(
    ("change", "tuned"), [({}, 1), ({"SHARDED": "no"}, 2), ({"WAIT": "0.06"}, 2)]
)
def test_a_cached_answer_is_used_only_while_it_holds(tunings, monkeypatch, change, tuned):
    for environment in ({"SHARDED": "yes", "WAIT": "0.02"}, change):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        autotune(Rows(), batch_size=4, step_time=0.01)
    assert len(tunings) == tuned


def test_the_answer_is_cached_until_the_pipeline_changes(tunings, tmp_path, caplog):
    def tuned(samples=64):
        caplog.clear()
        with caplog.at_level(logging.INFO):
            found = autotune(Items(samples, lambda index: time.sleep(0.02)), step_time=0.01)
        (line,) = caplog.messages
        return found, "from the cache" in line

    (first, hit), (again, hit_again) = tuned(), tuned()
    assert (again, again.report, hit, hit_again) == (first, first.report, False, True)
    next(tmp_path.rglob("*.json")).write_text('{"format": 1, "settings": ')
    assert not tuned()[1]
    assert not tuned(65)[1]


def test_a_cache_that_cannot_be_written_is_no_error(tunings, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert autotune(Items())["num_workers"] == 4


def test_the_answer_pickles_as_a_plain_dict(tunings):
    found = autotune(Items())
    assert type(pickle.loads(pickle.dumps(found))) is dict
    torch.save({"loader": found}, checkpoint := io.BytesIO())
    assert torch.load(io.BytesIO(checkpoint.getvalue()), weights_only=True)["loader"] == found


def test_step_cpu_reaches_the_engine_and_the_key(tunings):
    for step_cpu in ("4ms", 0):
        autotune(Items(), step_time=0.01, step_cpu=step_cpu)
    assert [request.step_cpu_s for request, _ in tunings] == [0.004, 0]


def on_two_ranks(folder, work):
    def main(rank):
        (folder / f"{rank}.json").write_text(json.dumps(work(rank)))

    ranks = [multiprocessing.get_context("fork").Process(target=main, args=(r,)) for r in (0, 1)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(100)
        rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


def join_job(folder, rank, **more):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2, **more)


@pytest.mark.slow
def test_every_ranks_limits_and_fixed_arguments_count(tunings, tmp_path):
    def work(rank):
        join_job(tmp_path, rank)
        own = {"max_memory": 10**6, "num_workers": 2} if rank else {}
        found = autotune(Items(), prefetch_factor=3 + rank, cache=False, **own)
        request, _ = tunings[0]
        return request.max_memory, request.fixed, found["prefetch_factor"]

    fixed = {"num_workers": 2, "prefetch_factor": 3}
    assert on_two_ranks(tmp_path, work) == [[10**6, fixed, 3], [10**6, fixed, 4]]


@pytest.mark.slow
def test_a_rank_that_never_calls_does_not_end_the_job(tunings, tmp_path, monkeypatch):
    def work(rank):
        join_job(tmp_path, rank)
        found = None if rank else autotune(Items(), budget=0.3)
        dist.barrier()
        return found and [found["num_workers"], found.report.warnings[0].message[:21]]

    monkeypatch.setattr(control_group, "MOST_LATE_S", 0.3)
    assert on_two_ranks(tmp_path, work)[0] == [0, "rank 1 did not call a"]


@pytest.mark.slow
@pytest.mark.parametrize("launcher_store", [True, False])
def test_ranks_share_the_node_before_init_process_group(tunings, tmp_path, launcher_store):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(seconds=60))

    def work(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port))
        os.environ.update(TORCHELASTIC_USE_AGENT_STORE=str(launcher_store))
        autotune(Items(), max_memory=1000, cache=False)
        request, ranks = tunings[0]
        return ranks, describe(request.loader, True).place.cores, request.max_memory

    expected = [2, usable_cores(), 1000] if launcher_store else [1, usable_cores() / 2, 500]
    assert on_two_ranks(tmp_path, work) == [expected] * 2


@pytest.mark.slow
def test_on_macos_and_windows_it_warns_and_keeps_the_settings():
    script = """
import os, sys, psutil, torch.utils.data
sys.modules.update(fcntl=None, resource=None)
del os.fork, os.sched_getaffinity, os.register_at_fork
from ddp_bench import autotune, integrations
found = autotune(torch.utils.data.DataLoader(range(9), num_workers=2), step_time=0.1)
print(found["num_workers"], autotune(range(9))["num_workers"], found.report)
"""
    out, err = finish(start(sys.executable, "-c", script))
    assert out.startswith("2 0")
    assert "only on Linux" in out
    assert "RuntimeWarning" in err
