from dataclasses import replace

import numpy as np
import pytest

from ddp_bench.analysis.diagnosis.bottleneck import gains, with_bottleneck
from ddp_bench.base.records.profile import Profile, Resources
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trial import Observation, Trial

EASY = Profile(2, np.full(50, 0.004), np.full(50, 0.002), np.zeros(2), np.zeros(2), send_s=0.001)
PLANTED = {
    "cpu": {"cpu_s": np.full(50, 0.1)},
    "io": {"wait_s": np.full(50, 0.1)},
    "stalls": {"wait_s": np.array([0.002] * 48 + [1.0] * 2)},
    "handoff": {"send_s": 0.04, "receive_s": 0.01},
    "sampler": {"draw_s": 0.04},
    "epoch_start": {"boot_wait_s": 3.0},
    "straggler": {"slower_wait_s": np.array([0.0, 0.1])},
}


@pytest.mark.parametrize("kind", PLANTED)
def test_the_planted_cost_is_the_one_worth_removing(kind):
    resources = Resources(cores=2, sharing=2, epoch_batches=200, step_s=0.01)
    found = gains(replace(EASY, **PLANTED[kind]), resources, Settings.of(2))
    assert next(iter(found)) == kind
    assert found[kind] > 1.5


@pytest.mark.parametrize(("step_s", "is_step"), [(0.0102, True), (0.013, False)])
def test_a_job_that_waits_little_is_limited_by_its_step_unless_that_is_slowed(step_s, is_step):
    epoch_s = 100 * step_s / 0.93
    times = {"seconds": epoch_s, "epoch_s": epoch_s, "steady_batch_s": step_s, "start_s": 0.07}
    sums = {"batches": 100, "samples": 100, "epoch_samples": 100, "cpu_s": 0, "step_s": 0}
    seen = Observation(whole=True, wait_s=(0.07 * epoch_s,), **times, **sums)
    case = {"dataset": "d", "world_size": 1, "batch_size": 1, "step": "training", "loader": "a:1"}
    trial = Trial(**case, settings=Settings.of(2), step_s=step_s, observations=(seen,))
    found = with_bottleneck(trial, EASY, Resources(cores=2, epoch_batches=100, step_s=0.01))
    assert (found.bottleneck == "step") == is_step
