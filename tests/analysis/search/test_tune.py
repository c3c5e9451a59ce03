"""The search against simulated machines, which have effects that its own model lacks."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest

from ddp_bench.analysis.search.evidence import Result
from ddp_bench.analysis.search.space import Space
from ddp_bench.analysis.search.tune import Search
from ddp_bench.base.records.profile import Profile, Resources
from ddp_bench.base.records.settings import Settings

KINDS = {
    "cpu-bound": {"cpu": 0.25, "step": 0.026},
    "cpu, no step": {"cpu": 0.1},
    "light": {"cpu": 0.02, "step": 0.05},
    "remote": {"cpu": 0.01, "wait": 0.6, "step": 0.026},
    "mixed": {"cpu": 0.06, "wait": 0.12, "step": 0.02},
    "in memory": {"cpu": 1e-4},
    "slow start": {"cpu": 0.04, "step": 0.02, "boot": 2.0, "batches": 200},
    "narrow disk": {"cpu": 0.005, "wait": 0.2, "step": 0.01, "disk": 0.04},
    "thrashing disk": {"cpu": 0.005, "wait": 0.2, "step": 0.01, "disk": 0.04, "thrash": 0.15},
    "busy step": {"cpu": 0.3, "step": 0.03, "host": 1.0},
    "half busy step": {"cpu": 0.05, "wait": 0.1, "step": 0.03, "host": 0.5},
    "hyperthreads": {"cpu": 0.3, "step": 0.03, "host": 1.0, "full_speed": 0.7},
    "memory bandwidth": {"cpu": 0.1, "full_speed": 0.4},
}


@dataclass
class Machine:
    cores: int
    ranks: int
    seed: int
    cpu: float
    wait: float = 0.0
    step: float = 0.0
    host: float = 0.0  # the share of the step that uses a core
    boot: float = 0.02
    batches: int = 5000
    disk: float = 0.0  # the least time between one rank's batches
    thrash: float = 0.0  # what each doubling of its readers costs the disk, once it is full
    full_speed: float = 1.0  # the share of the cores that the memory can feed
    send: float = 0.001
    receive: float = 0.0005

    def __post_init__(self):
        self.random, self.trials = np.random.default_rng(self.seed), 0
        self.resources = Resources(
            self.cores / self.ranks, self.ranks, self.batches, self.step, self.step * self.host
        )

    def costs(self, workers):
        cores, readers = self.resources.cores, max(workers, 1)
        busy = readers * self.cpu / (self.cpu + self.wait)
        cpu = self.cpu * max(1, min(busy, cores) / max(1, self.full_speed * cores))
        cpu *= 1 + 0.04 * np.log2(max(1, busy / cores))  # more busy workers than cores
        queue = self.disk * readers / (self.wait + cpu)
        return cpu, max(
            self.wait, self.disk * readers * (1 + self.thrash * np.log2(max(1, queue))) - cpu
        )

    def rate(self, settings, step=None):
        workers, step = settings.num_workers, self.step if step is None else step
        cpu, wait = self.costs(workers)
        if not workers:
            return 1 / (cpu + wait + step)
        cores, host_s = self.resources.cores, step * self.host
        used = (cpu + self.send + self.receive + host_s) / cores
        if used > step and workers * cpu / (cpu + wait) > cores - 0.5:
            step += 0.8 * host_s  # the workers have taken its core
        batch = max(step + self.receive, (cpu + wait + self.send) / workers, used)
        start = cpu + wait + (0 if settings.persistent_workers else self.boot + 0.01 * workers)
        return 1 / (batch + start / self.batches)

    def measure(self, settings, stepped=True):
        self.trials += 1
        workers, luck = settings.num_workers, self.random.lognormal(0, 0.02)
        cpu, wait = self.costs(workers)
        draws = self.random.lognormal(0, 0.05, (2, max(4, workers) * self.ranks)) * luck
        starts = workers > 0 and not settings.persistent_workers
        profile = Profile(
            workers,
            cpu * draws[0],
            wait * draws[1],
            *np.zeros((2, self.ranks)),
            send_s=self.send * bool(workers),
            receive_s=self.receive * bool(workers),
            receive_cpu_s=self.receive * bool(workers),
            fork_s=0.01 * starts,
            boot_wait_s=self.boot * starts,
            core_load=min(1, max(workers, 1) * cpu / (cpu + wait) / self.resources.cores),
        )
        rate = self.rate(settings, None if stepped else 0.0)
        return Result(settings, rate / self.random.lognormal(0, 0.01) / luck, profile, stepped)


def tune(machine, space, given=None):
    search = Search(space, given)
    while proposal := search.ask(machine.resources):
        if result := machine.measure(proposal.settings, proposal.stepped):
            search.tell(result)
        else:
            search.tell_failure(proposal.settings)
    return search.outcome(machine.resources)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_the_pick_is_near_the_best_on_any_machine(kind):
    shares = []
    for seed, (cores, ranks) in enumerate(itertools.product((8, 32, 256), (1, 4, 8))):
        machine = Machine(cores, ranks, seed, **KINDS[kind])
        space = Space(machine.resources.cores)
        pick = tune(machine, space).settings
        rates = {one: machine.rate(one) for one in space.at(range(max(space.workers()) + 1), [2])}
        best = max(rates.values())
        needed = min(one.num_workers for one, rate in rates.items() if rate >= 0.99 * best)
        shares.append(machine.rate(pick) / best)
        assert machine.trials <= 8
        assert shares[-1] >= 0.92, (cores, ranks, pick, needed)
        assert pick.num_workers <= 1.4 * needed + 1, (cores, ranks, pick, needed)
    assert np.mean(shares) >= 0.97


def test_a_loader_that_is_as_good_keeps_its_settings():
    machine, given = Machine(32, 1, 0, **KINDS["light"]), Settings.of(6, 4)
    outcome = tune(machine, Space(32), given)
    assert (outcome.settings, outcome.kept) == (given, True)


def test_a_poor_loader_does_not():
    outcome = tune(Machine(32, 1, 0, **KINDS["remote"]), Space(32), Settings.of(4))
    assert outcome.settings.num_workers > 20
    assert not outcome.kept


def test_held_arguments_and_limits_are_kept():
    space = Space(32, {"prefetch_factor": 3}, allows=lambda one: one.num_workers <= 5)
    pick = tune(Machine(32, 1, 0, **KINDS["remote"]), space).settings
    assert (pick.num_workers, pick.prefetch_factor) == (5, 3)


def test_it_falls_back_to_what_works():
    class Fragile(Machine):
        def measure(self, settings, stepped=True):
            return None if settings.num_workers else super().measure(settings, stepped)

    assert tune(Fragile(32, 1, 0, **KINDS["remote"]), Space(32)).settings == Settings()


def test_workers_that_were_slow_to_start_do_not_rule_out_persistent_ones():
    class Busy(Machine):
        def rate(self, settings, step=None):
            starts = settings.num_workers and not settings.persistent_workers
            return super().rate(settings, step) / (10 if starts else 1)

    pick = tune(Busy(2, 1, 0, cpu=0.001, wait=0.02, batches=24), Space(2)).settings
    assert pick.persistent_workers


def test_one_worker_that_gains_nothing_does_not_rule_out_two():
    class QuickStep(Machine):
        """As a table of numbers and a 2.7 ms step on an H200, where two workers gained 13%."""

        def rate(self, settings, step=None):
            return {0: 233, 1: 225}.get(settings.num_workers, 264)

    machine = QuickStep(16, 1, 0, cpu=0.0015, step=0.0027, host=1.0, send=3e-4, receive=1e-4)
    assert tune(machine, Space(16)).settings.num_workers >= 2
