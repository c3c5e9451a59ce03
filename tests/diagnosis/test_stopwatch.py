"""The stopwatch on a clock and a timer that the test drives, so that every share is known."""

import random
import signal

import pytest

from ddp_bench.diagnosis import stopwatch


@pytest.mark.parametrize("call_s", [2e-4, 7e-4, 5e-3])
def test_a_call_into_c_is_charged_its_own_time_whatever_its_length(monkeypatch, call_s):
    now, handlers, jitter = 0.0, [], random.Random(0)
    for clock in ("perf_counter", "process_time"):
        monkeypatch.setattr(stopwatch, clock, lambda: now)
    monkeypatch.setattr(signal, "signal", lambda number, handler: handlers.append(handler))
    monkeypatch.setattr(signal, "setitimer", lambda *arguments: None)

    def spend(name, seconds):
        """Python handles a signal only when this returns."""
        nonlocal now
        before, now = now, now + seconds
        if int(now * 1000) > int(before * 1000):
            handlers[0](signal.SIGALRM, name)

    def load():
        while now < 5:
            spend("c", call_s)
            for _ in range(100):
                spend("python", call_s * jitter.uniform(0, 0.02))

    watch = stopwatch.Stopwatch(name_of=str)
    with watch.sampling():
        watch.run(stopwatch.OTHER, load)
    for seconds in watch.take():
        assert seconds == pytest.approx({"c": 2.5, "python": 2.5}, rel=0.04)
