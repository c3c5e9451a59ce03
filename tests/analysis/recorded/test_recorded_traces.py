"""The estimator, the diagnosis and the model against traces from real GPUs. See README.md."""

import json
from pathlib import Path

import numpy as np
import pytest

from ddp_bench.analysis.diagnosis.bottleneck import with_bottleneck
from ddp_bench.analysis.estimates.estimate import estimate
from ddp_bench.analysis.estimates.summary import summarize
from ddp_bench.analysis.search.space import Space, best_guess, predicted_rates
from ddp_bench.base.records.profile import Profile, Resources
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trace import Trace
from ddp_bench.base.records.trial import Trial
from tests.trials.engine.fake_executor import SPEC

H100, H200 = (
    [json.loads(line) for line in Path(__file__).with_name(name).read_text().splitlines()]
    for name in ("h100-plain-loop.jsonl", "h200-steady.jsonl")
)
DEVICE_S = 0.0301
# The batch size; the step alone and its host part; and what pinning a batch of that size costs.
JOBS = {
    "photos": (128, 0.0375, 0.0370, 0.016),
    "remote": (64, 0.0319, 0.0313, 0.0015),
    "cifar": (128, 0.0164, 0.0156, 0.0003),
    "text": (32, 0.0265, 0.0253, 0.0002),
}


def trial_of(run, batch_size, device_s=None):
    steps, workers = np.array(run["steps"]), run["settings"]["num_workers"]
    lead = run.get("timed_from_step", workers)
    trace = Trace(
        *(0.0, steps[:, 0], steps[:, 1], steps[-1, 1], 0.0, 0.0, 0),
        cut_short=True,
        lead=lead,
        samples=batch_size * len(steps),
        host_s=1.0,
        nvml_utilization=run.get("nvml_utilization"),
    )
    blank = Trial(dataset="x", world_size=1, batch_size=1, step="net", settings=run["settings"])
    return summarize(blank, [estimate([trace], [SPEC], workers, None, device_s)])


def profile(cpu_s, wait_s, pin_s):
    costs = np.full(8, cpu_s), np.full(8, wait_s), np.zeros(1), np.zeros(1)
    # One rank received at most 610 small batches a second.
    return Profile(1, *costs, send_s=5e-4, receive_s=1 / 610, pin_s=pin_s + 1 / 610)


def costs_on_the_h100(job):
    """A batch's cost is how long the loop waited for it with no workers."""
    size, step_s, host_s, pin_s = JOBS[job]
    runs = (run for run in H100 if run["job"] == job and not run["settings"]["num_workers"])
    steps = np.array(next(runs)["steps"])
    making_s = np.median(steps[1:, 0] - steps[:-1, 1])
    wait_s = 0.008 * size * (job == "remote")
    return profile(making_s - wait_s, wait_s, pin_s), Resources(16, 1, None, step_s, host_s)


@pytest.mark.parametrize("run", H200, ids=lambda run: run["case"])
def test_the_h200s_rate_and_utilization(run):
    trial = trial_of(run, 128, DEVICE_S)
    assert trial.samples_per_s == pytest.approx(run["samples_per_s"], rel=0.03)
    assert trial.gpu_utilization == pytest.approx(run["nvml_utilization"], abs=0.06)
    assert trial.nvml_utilization == pytest.approx(run["nvml_utilization"])
    assert trial.data_wait + trial.gpu_utilization <= 1


@pytest.mark.parametrize(
    ("job", "workers", "bottleneck"),
    [
        ("photos", 4, "cpu"),
        ("photos", 14, "cpu"),
        ("photos", 16, "cpu"),
        ("remote", 4, "io"),
        ("remote", 24, "step"),
        ("cifar", 0, "cpu"),
        ("cifar", 4, "step"),
        ("text", 0, "cpu"),
        ("text", 1, "step"),
    ],
)
def test_the_bottleneck_of_each_job_on_the_h100(job, workers, bottleneck):
    runs = (run for run in H100 if (run["job"], run["settings"]["num_workers"]) == (job, workers))
    trial = trial_of(next(runs), JOBS[job][0])
    assert with_bottleneck(trial, *costs_on_the_h100(job)).bottleneck == bottleneck


def costs_on_the_h200():
    """The mean CPU time of an image, and the step as it ran beside 8 workers."""
    plain = [run for run in H200 if run["case"] in ("w8", "w12", "w14", "w16", "w24")]
    cpu_s = 0.128 * np.mean([run["worker_cpu_ms_per_sample"] for run in plain])
    return profile(cpu_s, 0.0, 0.016), Resources(16, 1, None, 0.052, 0.052, DEVICE_S)


@pytest.mark.parametrize("run", [run for run in H200 if run["case"] in ("w16", "w24")])
def test_workers_that_slow_the_step_do_not_make_it_the_bottleneck(run):
    trial = with_bottleneck(trial_of(run, 128), *costs_on_the_h200())
    assert trial.data_wait < 0.05
    assert trial.step_s > 1.3 * 0.052
    assert trial.bottleneck == "cpu"


def test_the_model_predicts_that_photos_gains_nothing_past_14_workers():
    costs = costs_on_the_h200()
    rates = predicted_rates(*costs, [Settings.of(n, pin=True) for n in range(1, 33)])
    assert max(rates, key=rates.get).num_workers == 14
    assert best_guess(Space(16, pin=True), *costs).num_workers in (13, 14)
    for workers in (8, 12, 14, 16, 24):
        measured = np.mean([run["samples_per_s"] for run in H200 if run["case"] == f"w{workers}"])
        assert 128 * rates[Settings.of(workers, pin=True)] == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize(
    ("costs", "workers", "least"),
    [(costs_on_the_h200(), 16, 1.1), (costs_on_the_h100("cifar"), 3, 1.03)],
    ids=["photos", "cifar"],
)
def test_the_model_predicts_that_pinning_helps(costs, workers, least):
    both = [Settings.of(workers, pin=pin) for pin in (False, True)]
    unpinned, pinned = predicted_rates(*costs, both).values()
    assert pinned > least * unpinned
