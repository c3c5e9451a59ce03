"""The monitor on a clock that the test moves, so that every figure is exact."""

import dataclasses
import itertools
import pickle
import signal
import time
from functools import partial

import numpy as np
import pytest
from torch.utils.data import DataLoader

from ddp_bench import adaptive
from ddp_bench.analysis.estimates.timer import StepTimer
from ddp_bench.base.records.loader_spec import LoaderSpec
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.telemetry.usage import this_rank
from ddp_bench.job.collector.collector import JobCollector
from ddp_bench.job.collector.tally import SettingTally
from ddp_bench.job.in_rank import batch_log, cpu_samples, messages, watcher
from ddp_bench.job.in_rank.monitor import LoaderMonitor
from ddp_bench.job.in_rank.periods import SettingsValues
from ddp_bench.results.reports import watched
from ddp_bench.results.reports.html import render_html
from ddp_bench.results.reports.text import render_run
from tests.results.reports.made_runs import EMPTY


class Job:
    """A loader whose batches of 4 take `wait_s(batch)` to come."""

    def __init__(self, monkeypatch, wait_s, batches=100):
        self.now, self.wait_s, self.periods = 0.0, wait_s, []
        monkeypatch.setattr(batch_log, "StepTimer", lambda: StepTimer(lambda: self.now))
        self.loader = DataLoader(range(4 * batches), batch_size=4)
        self.monitor = LoaderMonitor("train.py:1")
        self.monitor.listeners.append(self._receive)

    def _receive(self, period):
        self.periods.append(pickle.loads(pickle.dumps(period)))

    def __iter__(self):
        return self.monitor.timed(self.loader, self._batches)

    def _batches(self):
        for number in range(len(self.loader)):
            self.now += self.wait_s(number)
            yield number


def figures(*jobs):
    tally = SettingTally(Settings())
    for rank, job in enumerate(jobs):
        for period in job.periods:
            tally.add(rank, period)
    tally.settle_pauses(float("inf"))
    seen = tally.observation(len(jobs))
    return pytest.approx((seen.samples_per_s, seen.wait_s[-1] / seen.epoch_s), rel=1e-3)


def test_pauses_within_and_between_epochs_are_not_counted(monkeypatch):
    job = Job(monkeypatch, lambda batch: 0.03)
    for _ in range(2):
        for batch in job:
            job.now += 0.01 + 5 * (batch == 50)
        job.now += 60
    assert figures(job) == (100, 0.75)


@pytest.mark.parametrize("window", [1, 4])
def test_a_wrapper_that_reads_ahead_loses_no_step(monkeypatch, window):
    job = Job(monkeypatch, lambda batch: 0.03, batches=20)
    ahead = (batch for batch, _ in itertools.pairwise(itertools.chain(job, [None])))
    while fetched := list(itertools.islice(ahead, window)):
        job.now += 0.01 * len(fetched)
    assert figures(job) == (100, 0.75)


def test_a_quick_look_weighs_the_start_as_a_whole_epoch_would(monkeypatch):
    job = Job(monkeypatch, lambda batch: 0.03 if batch else 10.03, batches=1000)
    for _ in itertools.islice(job, 50):
        job.now += 0.01
    assert figures(job) == (4000 / 50, 40 / 50)


def test_a_loop_that_leaves_at_the_last_batch_loses_no_step(monkeypatch):
    job = Job(monkeypatch, lambda batch: 0.03 if batch else 0.43, batches=10)
    for _ in range(3):
        batches = iter(job)
        for _ in range(10):
            next(batches)
            job.now += 0.01
        job.now += 60
    iter(job)  # ends the last epoch
    assert figures(job) == (40 / 0.8, 0.7 / 0.8)


def test_a_new_iterator_for_each_step_is_timed(monkeypatch):
    job = Job(monkeypatch, lambda batch: 0.03)
    for _ in range(20):
        next(iter(job))
        job.now += 0.01
    assert figures(job) == (100, 0.75)


def test_waiting_for_another_ranks_stall_is_no_pause(monkeypatch):
    waiting = Job(monkeypatch, lambda batch: 0.0)
    for batch in waiting:
        waiting.now += 0.01 + (batch == 50)
    stalled = Job(monkeypatch, lambda batch: float(batch == 50))
    for _ in stalled:
        stalled.now += 0.01
    assert figures(waiting, stalled) == (400, 0.5)


def test_a_very_fast_loop_has_periods_of_bounded_size(monkeypatch):
    job = Job(monkeypatch, lambda batch: 1e-5, batches=10_000)
    for _ in job:
        job.now += 1e-5
    assert [period.batches for period in job.periods] == [4096, 4096, 1808]


@pytest.mark.parametrize("window", [2, 5, 8])
def test_sampled_cpu_times_meet_every_part_of_an_accumulation_window(monkeypatch, window):
    job, cpu_s = Job(monkeypatch, lambda batch: 0.0, batches=40_000), 0.0
    monkeypatch.setattr(cpu_samples.time, "process_time", lambda: cpu_s)
    for batch in job:
        step_s = 0.005 + 0.005 * window * (batch % window == 0)
        job.now, cpu_s = job.now + step_s, cpu_s + step_s
    assert sum(period.step_cpu_s for period in job.periods) == pytest.approx(cpu_s, rel=0.1)


def test_a_fault_turns_the_monitor_off_with_one_line(monkeypatch, capsys):
    job = Job(monkeypatch, lambda batch: 0.5)
    job.monitor.listeners.append(lambda period: 1 / 0)
    for _ in range(2):
        assert list(job) == list(range(100))
    assert capsys.readouterr().err.count("stopped watching train.py:1") == 1


def test_an_error_from_the_jobs_signal_handler_is_not_swallowed(monkeypatch):
    def handler(number, frame):
        raise TimeoutError

    job, previous = Job(monkeypatch, lambda batch: 0.5), signal.signal(signal.SIGUSR2, handler)
    job.monitor.listeners.append(lambda period: signal.raise_signal(signal.SIGUSR2))
    try:
        with pytest.raises(TimeoutError):
            list(job)
    finally:
        signal.signal(signal.SIGUSR2, previous)


def test_each_setting_of_a_tuned_loader_is_a_trial(monkeypatch, tmp_path):
    tuned = Settings.of(3)
    job = Job(monkeypatch, lambda batch: 0.03 if batch < 50 else 0.0, batches=200)
    for batch in job:
        if batch == 50:
            job.monitor.settings_changed(tuned, "The step was waiting.")
        job.now += 0.01
    facts = dict.fromkeys(field.name for field in dataclasses.fields(messages.LoaderFacts))
    facts |= {"rank": 0, "world_size": 1, "spec": LoaderSpec(this_rank()), "dataset": "Toy"}
    change = messages.SettingsChanged(2.0, tuned, "The step was waiting.")
    first = messages.LoaderFacts(**facts | {"values": SettingsValues.of(Settings())})
    for content in (first, *job.periods, change, messages.TunerAdvice(tuned, None)):
        messages.send(tmp_path, "train.py:1", content)
    collector = JobCollector(tmp_path, origin=0.0)
    collector.poll()
    collector.assess(final=True)
    run = collector.fill(EMPTY.model_copy(update={"command": "run", "complete": True}))

    (pick,) = run.recommendations
    assert [trial.settings for trial in run.trials] == [Settings(), tuned]
    assert (pick.settings, pick.predicted) == (tuned, False)
    assert pick.gain_over_start == pytest.approx(4, rel=0.03)
    rows = watched.table(*watched.loaders_of(run))
    assert [row[rows.header.index("batches")] for row in rows.rows] == ["50", "150"]
    assert "At 2.0 s: num_workers=3" in render_run(run) and "3×2" in render_html([run])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_quick_loop_is_counted_in_full_though_few_batches_are_looked_at(workers, monkeypatch):
    monkeypatch.setattr(batch_log, "_QUICK_LOOP_S", 1.0)
    monkeypatch.setattr(batch_log, "_FULL_AFTER_SLOW_WAIT", 0)
    sizes = [1 + number % 3 for number in range(1500)]
    batches = [list(range(size)) for size in sizes]
    loader = adaptive(DataLoader(range(3), batch_sampler=batches, num_workers=workers))
    monitor, periods, looks = watcher.monitor_of(loader), [], []
    monitor.keeps_periods_from = 0.0
    monitor.listeners.append(periods.append)
    monkeypatch.setattr(monitor.log, "arrived", partial(noting, looks, monitor.log.arrived))
    for number, _ in enumerate(loader):
        time.sleep(0.3 * (number == 1000))
    assert len(looks) < len(sizes) / 4
    assert sum(period.batches for period in periods) == len(sizes)
    assert sum(period.samples for period in periods) == sum(sizes)
    assert np.concatenate([period.pauses_s for period in periods])[1000] > 0.25


def noting(calls, function, argument):
    calls.append(None)
    return function(argument)
