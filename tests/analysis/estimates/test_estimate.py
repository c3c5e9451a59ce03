"""Simulated traces whose true rate is known."""

from dataclasses import replace

import numpy as np
import pytest

from ddp_bench.analysis.estimates.estimate import estimate, stopping_s
from ddp_bench.analysis.estimates.summary import summarize
from ddp_bench.analysis.stats import Scatter, interval
from ddp_bench.base.records.profile import Resources
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trace import Window
from ddp_bench.base.records.trial import Trial
from ddp_bench.trials.engine.windows import WindowPlanner
from tests.trials.engine.fake_executor import NODE, SPEC, simulate

BLANK = Trial(dataset="x", world_size=1, batch_size=10, step="net", settings=Settings.of(1))


def whole(workers, length, *costs, prefetch=2, **more):
    window = Window(Settings.of(workers, prefetch), length, whole=True)
    return simulate(window, length, *costs, **more)


@pytest.mark.parametrize(("making_s", "step_s"), [(0.4, 0.01), (0.02, 0.05)])
def test_three_bursts_give_the_whole_epochs_time(making_s, step_s):
    cut = simulate(Window(Settings.of(4), 12, lead=4), 400, 0.0, making_s, step_s, start_s=2.0)
    epoch_s = whole(4, 400, 0.0, making_s, step_s, start_s=2.0).ended_s
    seen = estimate([replace(cut, busy_s=np.full(12, step_s))], [SPEC], 4, 400)
    assert (seen.epoch_samples, seen.epoch_s) == pytest.approx((4000, epoch_s))
    assert seen.busy_s == pytest.approx(400 * step_s)
    assert seen.wait_s[0] == pytest.approx(epoch_s - 400 * step_s)


@pytest.mark.parametrize("prefetch", [2, 8])
@pytest.mark.parametrize("workers", [1, 2, 3, 8])
@pytest.mark.parametrize(("cpu_s", "host_s"), [(0.04, 0.02), (0.04, 0.01), (0.015, 0.02)])
def test_a_step_that_shares_two_cores_with_the_workers(workers, prefetch, cpu_s, host_s):
    resources, costs = Resources(2, 1, 600, 0.02, host_s), (cpu_s, 0.0, 0.02, host_s, 2)
    window = WindowPlanner(False).plan(Settings.of(workers, prefetch), 0.0, resources, None)
    window = replace(window, batches=window.lead + 24)
    seen = estimate([simulate(window, 600, *costs)], [SPEC], workers, 600)
    epoch = whole(workers, 600, *costs, prefetch=prefetch)
    assert seen.epoch_s == pytest.approx(epoch.ended_s, rel=0.03)
    assert seen.epoch_s >= 600 * (cpu_s + host_s) / 2 * 0.99  # all that the cores can give
    assert seen.step_s + seen.wait_s[0] == pytest.approx(seen.epoch_s)


def test_a_queue_that_is_still_filling_does_not_pass_for_the_steady_state():
    costs = 0.04, 0.0, 0.02, 0.02, 2
    filling = simulate(Window(Settings.of(8, 8), 16, lead=8), 600, *costs)
    assert np.diff(filling.stepped_s)[8:].mean() > 0.06
    assert estimate([filling], [SPEC], 8, 600).steady_batch_s == pytest.approx(0.03, rel=0.05)


def test_batches_made_before_the_window_are_not_credited_to_it():
    cut = simulate(Window(Settings.of(4, 4), 16, lead=4), 400, 0.0, 1.0, 0.001)
    arrived = np.maximum(cut.arrived_s, 2.5)  # the training process came late to a full queue
    cut = replace(cut, arrived_s=arrived, stepped_s=arrived + 0.001)
    assert estimate([cut], [SPEC], 4, 400).steady_batch_s == pytest.approx(0.25, rel=0.01)


def test_wait_and_both_utilizations_describe_the_same_epoch():
    cut = simulate(Window(Settings.of(2), 12, lead=2), 100, 0.0, 0.1, 0.005, start_s=5.0)
    seen = estimate([replace(cut, nvml_utilization=0.8)], [SPEC], 2, 100, device_s=0.04)
    trial = summarize(BLANK, [seen])  # half of the epoch is its start
    assert (trial.gpu_utilization, trial.nvml_utilization) == pytest.approx((0.4, 0.4), abs=0.01)
    assert trial.data_wait == pytest.approx(0.6, abs=0.01)


@pytest.mark.parametrize(("cores", "seconds"), [(2, 0.08), (64, 0.04)])
def test_workers_are_forked_in_turn_but_stop_side_by_side(cores, seconds):
    cut = simulate(Window(Settings.of(4), 12, lead=4), 400, 0.0, 0.1, 0.01)
    cut.made["cores"] = cores
    assert stopping_s(replace(cut, started_s=0.3, start_cpu_s=0.16)) == pytest.approx(seconds)


def test_the_slowest_rank_sets_the_rate_of_all():
    ranks = [whole(1, 10, 0.0, wait_s, 0.0) for wait_s in (0.1, 0.2)]
    assert estimate(ranks, [SPEC] * 2, 1, 10).samples_per_s == pytest.approx(200 / 2.0)


@pytest.mark.parametrize(("affinity", "batch_s"), [(NODE.affinity, 0.15), (frozenset([9]), 0.2)])
def test_a_rank_that_got_less_of_shared_cores_for_a_while_will_catch_up(affinity, batch_s):
    window = Window(Settings.of(2), 12, lead=2)
    ranks = [simulate(window, 400, 0.1, 0.0, 0.0, cores=cores) for cores in (0.5, 5 / 6)]
    specs = SPEC, replace(SPEC, place=replace(NODE, affinity=affinity))
    assert estimate(ranks, specs, 2, 400).steady_batch_s == pytest.approx(batch_s)


def test_samples_and_time_are_added_up_not_rates():
    seen = [estimate([whole(1, 10, 0.0, wait_s, 0.0)], [SPEC], 1, 10) for wait_s in (0.1, 0.3)]
    assert summarize(BLANK, seen).samples_per_s == pytest.approx(200 / 4.0)
    assert summarize(BLANK, seen[:1]).interval is None


def test_the_interval_holds_the_truth_95_times_in_100():
    random, held = np.random.default_rng(0), 0
    for _ in range(2000):
        own, *others = random.lognormal(0, 0.06, (5, 2)).tolist()
        low, high = interval(np.mean(own), own, Scatter.pooled(others))
        held += low <= 1 <= high
    assert 0.935 < held / 2000 < 0.975
