"""The sampler keeps a thread for life, so each test runs in a fork."""

import ctypes
import gc
import os
import re
import select
import signal
import threading
import time
import zlib
from collections import Counter
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from ddp_bench.base.process.isolate import run_isolated
from ddp_bench.base.process.thread_timer import cpu_clock, kernel_version, never_interrupts_calls
from ddp_bench.base.process.time_slices import wake_promptly
from ddp_bench.loader.hooks import stack_sampler
from ddp_bench.loader.hooks.stack_sampler import StackSampler
from tests.trials.measure.test_breakdown import Calling

pytestmark = pytest.mark.skipif(not never_interrupts_calls(), reason="an old kernel")
NOISE = bytes(range(256)) * 400


def line(mark):
    lines = Path(__file__).read_text().splitlines()
    return f"{Path(__file__).name}:{next(n for n, t in enumerate(lines, 1) if t.endswith(mark))}"


def for_cpu_s(seconds):
    """By the scheduler's ticks, as the sampler counts. Reading the exact clock lets a busy machine
    switch threads between ticks, so a loop on that one is charged too few."""
    clock = cpu_clock(threading.get_native_id(), in_ticks=True)
    until = time.clock_gettime(clock) + seconds
    return iter(lambda: time.clock_gettime(clock) < until, False)


def sampled(function, length):
    def run():
        sampler = StackSampler(interval_s=0.002)
        sampler.since = time.monotonic()
        sampler.start()
        results = [int(batch) for batch in DataLoader(Calling(function, length))]
        sampler.stop()
        return sampler.times, results

    return run_isolated(run, 120)


def by_line(seconds):
    lines = Counter()
    for site, part_s in seconds.items():
        lines[site.where] += part_s / sum(seconds.values())
    return lines


def mixed(index):
    for _ in for_cpu_s(0.006):
        sum(number * number for number in range(4000))  # Python
    for _ in for_cpu_s(0.006):
        sum(range(40_000))  # held
    for _ in for_cpu_s(0.006):
        zlib.compress(NOISE)  # released
    time.sleep(0.01)  # asleep
    return 0


def test_python_and_c_get_their_shares_and_waiting_is_kept_apart():
    times, _ = sampled(mixed, 70)
    cpu, wait = by_line(times.cpu_s), by_line(times.wait_s)
    shares = [cpu[line(mark)] for mark in ("# Python", "# held", "# released")]
    assert shares == pytest.approx([1 / 3] * 3, abs=0.12)
    assert wait.most_common(1)[0][0] == line("# asleep") and cpu[line("# asleep")] < 0.05
    assert not times.approximate


def test_a_wait_with_the_gil_held_is_found_at_its_own_line():
    libc = ctypes.PyDLL(None)

    def blocks(index):
        libc.usleep(40_000)  # blocked
        return sum(number * number for number in range(40_000)) % 7

    times, _ = sampled(blocks, 40)
    assert by_line(times.wait_s)[line("# blocked")] > 0.8


def test_a_thread_that_wakes_promptly_keeps_its_priority():
    def run():
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        nice = os.nice(3)
        wake_promptly()
        slices = re.findall(r"se.slice +: +(\d+)", Path("/proc/self/sched").read_text())
        return os.nice(0) - nice, os.sched_getscheduler(0), slices

    nicer, policy, slices = run_isolated(run, 60)
    assert (nicer, policy) == (0, os.SCHED_BATCH)
    assert slices == ["100000"] or kernel_version() < (6, 12)


def test_the_seconds_stay_right_as_the_rate_is_halved(monkeypatch):
    monkeypatch.setattr(stack_sampler, "_SLOWER_AFTER_S", (0.1, 0.2, 0.3))
    times, _ = sampled(lambda index: len(list(for_cpu_s(0.1))), 10)
    assert sum(times.cpu_s.values()) == pytest.approx(1.0, rel=0.2)


def test_no_system_call_fails_and_the_scripts_timers_stay_its_own():
    libc = ctypes.CDLL(None)

    def polls(index):
        if not index:
            signal.setitimer(signal.ITIMER_REAL, 1000)
        failed = sum(libc.poll(None, 0, 0) + libc.usleep(20) != 0 for _ in for_cpu_s(0.1))
        untouched = signal.getitimer(signal.ITIMER_REAL)[0] > 900
        others = signal.getitimer(signal.ITIMER_PROF), signal.getitimer(signal.ITIMER_VIRTUAL)
        return failed + (not untouched) + any(map(any, others))

    times, faults = sampled(polls, 5)
    assert faults == [0] * 5 and sum(times.cpu_s.values()) > 0.2


def test_a_collection_is_not_charged_to_the_line_that_started_it(request):
    gc.callbacks.append(another_librarys := lambda phase, info: None)
    request.addfinalizer(lambda: gc.callbacks.remove(another_librarys))

    def collects(index):
        records = [[number] for number in range(100_000)]
        for _ in for_cpu_s(0.3):
            gc.collect()
        return len(records)

    times, _ = sampled(collects, 1)
    collecting_s = sum(s for site, s in times.cpu_s.items() if site.name == "garbage collection")
    assert collecting_s > 0.15  # of the 0.3 s; building the records may take as long again


def test_a_script_that_is_told_of_every_signal_gets_none_of_ours():
    def run():
        read_end, write_end = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(write_end)
        sampler = StackSampler(interval_s=0.002)
        sampler.start()
        list(for_cpu_s(0.1))
        return sampler.approximate, select.select([read_end], [], [], 0)[0]

    assert run_isolated(run, 60) == (True, [])
