from dataclasses import replace

import numpy as np
import pytest

from ddp_bench.diagnosis.bottleneck import gains
from ddp_bench.schema.profile import Profile, Resources
from ddp_bench.schema.settings import Settings

EASY = Profile(2, np.full(50, 0.004), np.full(50, 0.002), np.zeros(2), np.zeros(2), send_s=0.001)
PLANTED = {
    "cpu": {"cpu_s": np.full(50, 0.1)},
    "io": {"wait_s": np.full(50, 0.1)},
    "stalls": {"wait_s": np.array([0.002] * 48 + [1.0] * 2)},
    "handoff": {"send_s": 0.04, "receive_s": 0.01},
    "epoch_start": {"boot_wait_s": 3.0},
    "straggler": {"slower_wait_s": np.array([0.0, 0.1])},
}


@pytest.mark.parametrize("kind", PLANTED)
def test_the_planted_cost_is_the_one_worth_removing(kind):
    resources = Resources(cores=2, sharing=2, epoch_batches=200, step_s=0.01)
    found = gains(replace(EASY, **PLANTED[kind]), resources, Settings.of(2))
    assert next(iter(found)) == kind
    assert found[kind] > 1.5
