"""scripts/gpu_check, with no GPU. The figures are what an earlier version said on an H100 and an
H200, and what a plain loop measured there."""

import json
import re
import sys

import pytest
import torch
import torch.distributed as dist

from bench.gpu_check import jobs
from bench.gpu_check.verdicts import judge, judge_turns
from tests.e2e.running import ROOT, finish, start


def settings(workers, prefetch=2):
    return {"num_workers": workers, "prefetch_factor": prefetch, "pin_memory": True}


def passes(setting, *figures):
    return {"settings": setting, "passes": [{"rate": r, "nvml": nvml} for r, nvml in figures]}


H200 = [
    passes(settings(14), (1773, 0.434), (2071, 0.519)),
    passes(settings(16), (1725, 0.44), (1796, 0.441)),
    passes(settings(16, 4), (901, 0.247), (1425, 0.337)),
]
TRUE = {"samples_per_s": 1760, "gpu_utilization": 0.42, "bottleneck": "cpu"}


def failed(pick=None, our_step_ms=50, step_ms=(42, 59), batch_size=128, **said):
    trial = {"role": "candidate", "status": "ok", "settings": settings(16), **TRUE, **said}
    run = {
        "trials": [trial | {"batch_size": batch_size}],
        "recommendations": [{"settings": pick or settings(14)}],
        "diagnoses": [{"ceiling_samples_per_s": 1e3 * batch_size / our_step_ms}],
    }
    measured = {
        "sweep": run,
        "autotune": {"settings": settings(14), "rate": 1900},
        "ceiling": [1e3 * batch_size / ms for ms in step_ms],
        "plain": H200,
    }
    return {check.name.partition(",")[0] for check in judge(measured) if not check.passed}


def test_true_figures_pass():
    assert failed() == set()


@pytest.mark.parametrize("said", [1.0, None])
def test_it_catches_full_utilization_where_nvml_reads_a_third(said):
    assert failed(gpu_utilization=said) == {"utilization"}


def test_it_catches_the_step_blamed_for_what_the_workers_took():
    assert failed(bottleneck="step") == {"diagnosis"}


def test_it_catches_a_pick_made_from_a_wrong_rate():
    wrong = {"settings": settings(16, 4), "samples_per_s": 2465}
    assert failed(settings(16, 4), gpu_utilization=0.63, **wrong) == {"the sweep's pick"}


@pytest.mark.parametrize(
    ("plain", "sweep", "passed"),
    [
        ((1800, 1750, 1820), (1740, 1790), True),
        ((1800, 1750, 1820), (1200, 1250), False),
        ((1800, 1300, 1820), (1280, 1310), None),
        ((1800, 1750, 1820), (1740, None), False),
    ],
)
def test_turns_tell_a_bias_from_drift(plain, sweep, passed):
    turns = {
        name: [[{"workers": 8, "rate": rate}] for rate in rates]
        for name, rates in (("plain", plain), ("sweep", sweep))
    }
    assert [check.passed for check in judge_turns(turns)] == [passed]


def test_it_catches_our_step_taking_42_ms_for_a_plain_ones_25_to_32():
    assert failed(our_step_ms=42, step_ms=(25, 32), batch_size=64) == {"our step's length"}


@pytest.mark.parametrize(
    ("share", "claimed", "plain", "caught"),
    [
        (0.75, 131_000, 125_000, {"pick"}),
        (0.84, 348, 427, {"pick", "rate"}),
        (0.86, 6628, 6708, {"pick"}),
        (0.92, 1820, 1760, {"pick"}),
        (0.98, 1036, 1166, {"rate"}),
        (1.00, 241, 322, {"rate"}),
    ],
)
def test_it_catches_each_of_autotunes_six_answers(share, claimed, plain, caught):
    measured = {
        "sweep": None,
        "autotune": {"settings": settings(1), "rate": claimed},
        "plain": [passes(settings(1), (plain, None)), passes(settings(2), (plain / share, None))],
    }
    assert {check.name.split()[-1] for check in judge(measured) if not check.passed} == caught


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="here the check itself can run")
@pytest.mark.usefixtures("one_observation_each", "few_workers")
def test_a_rehearsal_reaches_every_comparison(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, jobs.__name__)  # so that the forks import the tiny job
    monkeypatch.setattr(
        "ddp_bench.trials.engine.what_ifs.try_changes", lambda diagnosis, *_: diagnosis
    )
    for name in ("_LEAST_BUDGETED_WINDOW_S", "_LEAST_WINDOW_S", "_LONGEST_WINDOW_S"):
        monkeypatch.setattr(f"ddp_bench.trials.engine.grid_search.{name}", 0.2)
    check = start(sys.executable, ROOT / "scripts/gpu_check", "--rehearse", tmp_path, fork=True)
    out, err = finish(check, status=None)  # whether so short a run agrees is left to chance
    lines = dict(
        re.findall(r"^(?:ok|FAILED|unknown) +(?:photos|turns): ([^:,]+)[^:]*: (.*)", out, re.M)
    )
    assert "NVML has no figure" in lines.pop("utilization", ""), out + err
    assert lines.pop("the sweep's trials") == "1 worked"
    assert not re.search("not measured|^None", "\n".join(lines.values()), re.M), out
    picks = {"the sweep's pick", "autotune's pick", "adaptive's pick"}
    picks |= {"reused memory", "the decoded cache"}
    assert lines.keys() == {"rate", "diagnosis", "our step's length", "autotune's rate", *picks}
    turns = json.loads((tmp_path / "gpu-check-turns.json").read_text())
    for bursts in turns["plain"][0][0]["bursts"], turns["sweep"][0][0]["runs"][0]:
        assert min(burst["rate"] for burst in bursts) > 0 < sum(burst["cpu_s"] for burst in bursts)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cifar", "table"])
def test_the_jobs_that_a_rehearsal_leaves_out_train(name, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        step, (model, *_) = jobs.training_step(jobs.JOBS[name].model, torch.device("cpu"))
        before = [*model.parameters()][-1].clone()
        step(next(iter(torch.utils.data.DataLoader(jobs.JOBS[name].dataset(), 2))))
    finally:
        dist.destroy_process_group()
    assert not torch.equal([*model.parameters()][-1], before)
