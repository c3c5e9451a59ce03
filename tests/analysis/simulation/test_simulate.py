from dataclasses import replace

import numpy as np
import pytest

from ddp_bench.analysis.search.evidence import full_load_cost
from ddp_bench.analysis.search.space import Space, best_guess
from ddp_bench.analysis.simulation.simulate import predict
from ddp_bench.base.records.profile import Profile, Resources
from ddp_bench.base.records.settings import Settings


def profile(cpu_s=0.0, wait_s=0.0, **more):
    return Profile(1, np.zeros(40) + cpu_s, np.zeros(40) + wait_s, np.zeros(1), np.zeros(1), **more)


def test_the_step_and_the_workers_share_the_cores():
    resources = Resources(2, step_s=0.02, step_cpu_s=0.02)
    assert predict(profile(0.04), resources, [Settings.of(6, 4)]) == pytest.approx(1 / 0.03)


def test_the_pin_thread_is_a_stage_that_no_worker_count_can_pass():
    rates = predict(profile(0.01, pin_s=0.04), Resources(64), [Settings.of(32, pin=True)])
    assert rates == pytest.approx(25)


def test_cores_that_give_less_when_all_are_busy_are_seen_and_predicted():
    quiet, busy = profile(0.1, core_load=0.25), profile(0.14, core_load=1.0)
    resources = Resources(16, full_load_cost=full_load_cost([quiet, busy]))
    rates = predict(quiet, resources, [Settings.of(8), Settings.of(16)])
    assert rates == pytest.approx([80, 16 / 0.14])
    assert full_load_cost([quiet, replace(quiet, core_load=1.0)]) == 1


def test_a_loop_that_fetches_a_whole_window_needs_a_queue_that_holds_it():
    resources = Resources(8, step_s=0.1, fetch_batches=16)
    assert predict(profile(wait_s=0.05), resources, [Settings.of(1)]) < 0.72 * 10
    assert best_guess(Space(8), profile(wait_s=0.05), resources) == Settings.of(1, 16)


def test_no_queue_evens_out_a_cost_that_rises_along_the_epoch():
    waits, resources = np.linspace(0, 0.12, 40), Resources(8, 1, 5000, 0.03)
    mixed, rising = (
        predict(profile(wait_s=waits, drifts=drifts), resources, [Settings.of(2, 8)])[0]
        for drifts in (False, True)
    )
    assert mixed > 0.92 / 0.03
    assert rising == pytest.approx(1 / np.maximum(0.03, waits / 2).mean(), rel=0.08)


def test_a_busy_worker_holds_up_a_batch_only_until_it_has_made_its_queue():
    resources, one = Resources(8, step_s=0.01), [Settings.of(1, 2)]
    waits = profile(0.03, receive_s=1e-6, receive_busy_s=1.0)
    assert predict(waits, resources, one) == pytest.approx(1 / 0.03, rel=0.01)
    assert predict(replace(waits, cpu_s=waits.cpu_s / 6), resources, one) == pytest.approx(
        100, rel=0.01
    )
