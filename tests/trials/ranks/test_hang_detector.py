from types import SimpleNamespace

import pytest

from ddp_bench.base.process.heartbeat import Heartbeat, Phase
from ddp_bench.base.telemetry import usage
from ddp_bench.trials.ranks import hang_detector
from ddp_bench.trials.ranks.hang_detector import HangDetector


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, memory=2**32)
    monkeypatch.setattr(hang_detector, "time", clock)
    monkeypatch.setattr(usage, "memory_available", lambda: clock.memory)
    return clock


@pytest.mark.parametrize(
    ("phase", "limit_s"), [(Phase.LOADING, 5), (Phase.SETTING_UP, 30), (None, 120)]
)
def test_a_hang_is_a_time_in_which_no_rank_ticks(clock, phase, limit_s):
    stuck, other = Heartbeat(), Heartbeat()
    if phase is not None:
        stuck.tick(phase)
    detector = HangDetector([stuck, other], 5, launch_s=120)
    clock.now = 1000
    other.tick(Phase.WAITING)
    assert detector.poll() is None
    clock.now += limit_s
    assert detector.poll() is None
    clock.now += 0.1
    assert (detector.poll().kind, detector.poll().limit_s) == ("hang", limit_s)


def test_the_deadline_and_low_memory_stop_a_task_that_makes_progress(clock):
    detector = HangDetector([Heartbeat()], 60, deadline=10)
    assert detector.poll() is None
    clock.now = 11
    assert detector.poll().kind == "deadline"
    clock.memory = 10**6
    assert "only 1 MB of memory" in detector.poll().message
