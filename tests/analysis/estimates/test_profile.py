"""The costs that are read from a trace whose true costs are known."""

import numpy as np
import pytest

from ddp_bench.analysis.estimates.profile import profile_of
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trace import BATCH_RECORD, Trace

RECEIVE_S = 0.04


def slow_to_receive(making_s):
    """Each batch takes long to arrive. As that wait begins, the worker starts on a later one."""
    asked_s = 1 + np.arange(30) * (RECEIVE_S + 0.002)
    made = np.zeros(32, BATCH_RECORD)
    made["batch"] = np.arange(32)
    made["start_s"] = [0.0, 0.5, *(asked_s + 1e-4)]
    made["end_s"] = made["start_s"] + making_s
    made["cpu_s"] = making_s
    arrived_s = asked_s + RECEIVE_S
    trace = Trace(0.0, arrived_s, arrived_s + 0.002, arrived_s[-1], 0.0, 0.0, 0, made=made)
    return profile_of([trace], Settings.of(1))


def test_a_worker_that_computes_throughout_is_what_delays_the_handoff():
    profile = slow_to_receive(making_s=0.038)
    assert (profile.receive_s, profile.receive_busy_s) == pytest.approx((0, RECEIVE_S))


def test_a_worker_that_is_busy_for_only_a_moment_is_not():
    profile = slow_to_receive(making_s=1e-4)
    assert (profile.receive_s, profile.receive_busy_s) == pytest.approx((RECEIVE_S, 0))
