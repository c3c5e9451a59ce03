"""The online search on simulated machines, which follow a formula of their own, not our model."""

import random
from dataclasses import dataclass, replace

import numpy as np
import pytest

from ddp_bench.analysis.search.online import OnlineSearch
from ddp_bench.analysis.search.online_reading import JobReading
from ddp_bench.analysis.search.space import Space
from ddp_bench.base.records.profile import Profile, Resources
from ddp_bench.base.records.settings import Settings


@dataclass(frozen=True)
class Machine:
    cores: int
    ranks: int
    cpu_s: float
    wait_s: float
    step_s: float
    host_share: float = 0.0
    readers: float = 1e9  # that the storage serves at once, for each rank
    noise: float = 0.03
    stall_s: float = 0.0  # of one batch in 50

    def waiting_s(self, workers):
        return self.wait_s * max(1, workers / self.readers)

    def batch_s(self, settings):
        """The time for each batch, and the part of it in the step. A stall holds up the job for as
        long as it outlasts the queue."""
        workers = settings.num_workers
        making_s, cores = self.cpu_s + self.waiting_s(workers), self.cores / self.ranks
        if not workers:
            return making_s + self.step_s + self.stall_s / 50, self.step_s
        busy = self.cpu_s / max(making_s / workers, self.step_s) + self.host_share
        step_s = self.step_s * (1 + self.host_share * min(0.5, 0.05 * max(0, busy - cores)))
        cpu_s = (self.cpu_s + self.host_share * self.step_s) / cores
        usual_s = max(step_s, making_s / workers, cpu_s)
        return usual_s + max(0, self.stall_s - settings.queued_batches * usual_s) / 50, step_s

    def share_of_best(self, settings):
        best_s = min(self.batch_s(Settings.of(count, 32))[0] for count in range(1, 65))
        return best_s / self.batch_s(settings)[0]

    def read(self, settings, seconds, rng):
        workers = settings.num_workers
        batch_s, step_s = self.batch_s(settings)
        batches = max(6, 2 * workers, round(seconds / batch_s))
        error = self.noise / max(1, batches * batch_s) ** 0.5
        drift, each = rng.lognormal(0, error), rng.lognormal(0, 0.1, min(batches, 50))
        same, step = np.zeros(self.ranks), self.step_s * drift
        waits_s = self.waiting_s(workers) * each
        waits_s[0] += self.stall_s * len(each) / 50
        profile = Profile(workers, self.cpu_s * each, waits_s, same, same)
        resources = Resources(
            self.cores / self.ranks, self.ranks, step_s=step, step_cpu_s=step * self.host_share
        )
        wait = 1 - step_s / batch_s
        return JobReading(
            settings, batches, batches * batch_s * drift, error, wait, profile, resources
        )


class Job:
    def __init__(self, workers, seed=0):
        self.settings, self.search = Settings.of(workers), OnlineSearch()
        self.rng = np.random.default_rng(seed)

    def run(self, machine, seconds):
        """Returns the times of the changes."""
        fixed, changes, now = {"persistent_workers": False, "pin_memory": False}, [], 0.0
        space = Space(machine.cores / machine.ranks, fixed, most_workers=64)
        while now < seconds:
            reading = machine.read(self.settings, 1.0 if self.search.settled else 0.3, self.rng)
            now += reading.seconds
            if change := self.search.observe(reading, space):
                self.settings = change.settings
                changes.append((round(now), change.settings.num_workers))
        return changes


def random_machine(seed):
    choose = random.Random(seed)
    cores = choose.choice([8, 16, 32, 64, 128, 256])
    ranks = choose.choice([count for count in (1, 2, 4, 8, 16, 64) if 2 * count <= cores])
    step_s = choose.choice([0.01, 0.03, 0.1])
    return Machine(
        cores,
        ranks,
        cpu_s=step_s * choose.choice([0.3, 2, 6, 20]),
        wait_s=step_s * choose.choice([0, 0, 1, 10]),
        step_s=step_s,
        host_share=choose.choice([0, 0.9]),
        readers=choose.choice([1e9, 1e9, 6]),
        noise=choose.choice([0.01, 0.03, 0.05]),
    )


@pytest.mark.parametrize("seed", range(24))
def test_it_settles_within_five_changes_and_stays(seed):
    machine, job = random_machine(seed), Job([0, 64, 4][seed % 3], seed)
    changes = job.run(machine, 200)
    assert len(changes) <= 5 and all(at < 60 for at, _ in changes), (machine, changes)
    assert machine.share_of_best(job.settings) > 0.95, (machine, changes)


def test_the_largest_job_goes_straight_to_its_setting():
    machine, job = Machine(256, 64, cpu_s=0.06, wait_s=0.2, step_s=0.03), Job(0)
    ((at, _),) = job.run(machine, 100)
    assert at <= 2 and machine.share_of_best(job.settings) > 0.99


def test_rare_stalls_get_a_deeper_queue():
    machine, job = Machine(8, 1, cpu_s=0.01, wait_s=0, step_s=0.02, stall_s=0.4), Job(2)
    assert machine.share_of_best(job.settings) < 0.8
    job.run(machine, 60)
    assert machine.share_of_best(job.settings) > 0.98 and job.settings.prefetch_factor > 2


def test_the_best_setting_is_left_alone():
    assert not Job(5).run(Machine(32, 2, cpu_s=0.12, wait_s=0, step_s=0.03), 300)


def test_it_follows_the_costs_up_and_gives_workers_back_when_they_fall():
    quick, job = Machine(32, 2, cpu_s=0.02, wait_s=0.02, step_s=0.03), Job(2)
    slow = replace(quick, wait_s=0.4)
    job.run(quick, 30)
    job.run(slow, 10)
    assert slow.share_of_best(job.settings) > 0.95
    job.run(quick, 15)
    assert job.settings.num_workers <= 3


def test_costs_that_change_during_a_trial_are_not_blamed_on_it():
    quick, job = Machine(32, 2, cpu_s=0.02, wait_s=0.05, step_s=0.03), Job(1)
    slow = replace(quick, wait_s=0.5)
    assert job.run(quick, 0.1)
    job.run(slow, 3)
    assert slow.share_of_best(job.settings) > 0.95


def test_a_change_that_gains_nothing_is_taken_back():
    machine, job = Machine(32, 1, cpu_s=0.001, wait_s=0.1, step_s=0.005, readers=4), Job(4)
    changes = job.run(machine, 300)
    assert changes[0][1] > 4 and job.settings.num_workers in (4, 5)


def test_after_two_failures_it_stays_with_what_worked():
    machine, job = Machine(32, 1, cpu_s=0.3, wait_s=0, step_s=0.02), Job(2)
    tried = []
    for _ in range(100):
        if job.run(machine, 0.1):
            tried.append(job.settings.num_workers)
            job.search.failed(job.settings, Settings.of(2))
            job.settings = Settings.of(2)
    assert len(tried) == 2 and tried[1] <= tried[0] // 2
