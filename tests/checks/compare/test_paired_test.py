import math
import random
from collections import Counter

import pytest
from scipy import stats

from ddp_bench.analysis.estimates.ratios import Estimate, paired_ratio, unpaired_ratio
from ddp_bench.base.records.comparison import Reading
from ddp_bench.checks.compare.paired_test import alternate


class Machine:
    """Takes 0.6 s an observation. A neighbour, while it is there, takes a third of the speed."""

    def __init__(self, seed, noise=0.06, neighbour=False):
        self.rng, self.noise, self.neighbour = random.Random(seed), noise, neighbour
        self.now, self.busy, self.order = 0.0, False, ""

    def version(self, name, speed=1.0, cpu=1.0, memory=1.0, stalls=0.0):
        def read():
            self.now += 0.6
            self.order += name
            self.busy ^= self.neighbour and self.rng.random() < 0.13
            luck = math.exp(self.rng.gauss(0, self.noise))
            stalled = self.rng.random() < stalls
            return Reading(
                samples_per_s=500 * speed * luck / (1.5 if self.busy else 1) / (1 + 4 * stalled),
                cpu_s_per_sample=0.004 * cpu / luck,
                peak_memory_bytes=1e9 * memory,
            )

        return read

    def compare(self, deadline=44, **new):
        versions = self.version("A"), self.version("B", **new)
        return alternate(
            "case", *versions, margin=0.05, deadline=deadline, clock=lambda: self.now, rng=self.rng
        )


def verdicts(count, machine, **new):
    return Counter(Machine(seed, **machine).compare(**new).verdict for seed in range(count))


@pytest.mark.parametrize("neighbour", [False, True])
def test_identical_code_is_not_called_regressed(neighbour):
    assert verdicts(400, {"neighbour": neighbour})["regressed"] <= 1


@pytest.mark.parametrize("neighbour", [False, True])
def test_a_fifth_slower_is_caught(neighbour):
    assert verdicts(200, {"neighbour": neighbour}, speed=0.8)["regressed"] >= 190


def test_repeated_looks_keep_the_error_rate_at_the_very_margin():
    assert verdicts(600, {}, speed=0.95, cpu=1.05)["regressed"] <= 600 * 0.025


@pytest.mark.parametrize(
    ("new", "verdict"),
    [
        ({}, "equivalent"),
        ({"speed": 0.8}, "regressed"),
        ({"speed": 1.3}, "improved"),
        ({"cpu": 1.3}, "regressed"),
        ({"memory": 1.3}, "regressed"),
        ({"speed": 2, "memory": 1.3}, "improved"),
    ],
)
def test_a_clear_case_ends_early(new, verdict):
    case = Machine(0, noise=0.005).compare(**new)
    assert (case.verdict, len(case.pairs)) == (verdict, 6)
    assert case.changes[0].ratio == pytest.approx(new.get("speed", 1), rel=0.02)
    assert ("memory" in (case.reason or "")) == ("memory" in new)


def test_a_gain_of_just_the_margin_is_not_left_undecided():
    assert set(verdicts(30, {"noise": 0.02}, speed=1 / 0.95)) <= {"improved", "equivalent"}


def test_rare_stalls_are_not_trimmed_into_a_pass():
    machine = Machine(1, noise=0.005)
    steady, turns = machine.version("B"), iter(range(1000))
    stalled = machine.version("B", stalls=1)
    case = alternate(
        "case",
        machine.version("A"),
        lambda: stalled() if next(turns) % 7 == 3 else steady(),
        margin=0.05,
        deadline=44,
        clock=lambda: machine.now,
    )
    assert case.verdict == "inconclusive"
    assert "slow observations" in case.reason


def test_the_time_asked_for_usually_settles_it():
    settled = []
    for seed in range(40):
        first = Machine(seed, noise=0.1).compare(deadline=15)
        if first.verdict == "inconclusive":
            again = Machine(seed + 100, noise=0.1).compare(deadline=15 + first.more_seconds)
            settled.append(again.verdict == "equivalent")
    assert len(settled) > 30
    assert sum(settled) > len(settled) / 2


def test_turns_are_balanced_and_end_by_the_deadline():
    machine = Machine(3, noise=0.15)
    machine.compare(deadline=24.1)
    assert machine.now <= 24.1
    assert {machine.order[at : at + 4] for at in range(0, 40, 4)} == {"ABBA", "BAAB"}


@pytest.mark.parametrize("machine", [{}, {"neighbour": True}, {"noise": 0.25}])
def test_a_large_slowdown_is_caught_with_no_time_left(machine):
    assert verdicts(200, machine, deadline=0, speed=0.64)["regressed"] >= 197


def test_running_over_raises_no_false_alarm_and_ends():
    cases = [Machine(seed, noise=0.25).compare(deadline=0) for seed in range(200)]
    assert sum(case.verdict == "regressed" for case in cases) <= 2
    assert len(Machine(0, noise=0.005).compare(deadline=0).pairs) == 6
    assert len(Machine(0, noise=3).compare(deadline=0).pairs) == 56


def test_intervals_agree_with_scipy():
    rng = random.Random(0)
    logs = [rng.gauss(0, 0.1) for _ in range(200)]
    ours = paired_ratio([1] * 200, [math.exp(one) for one in logs]).interval(0.05)
    assert [math.log(end) for end in ours] == pytest.approx(
        stats.mstats.trimmed_mean_ci(logs), abs=2e-4
    )
    base, new = logs[:5], logs[5:14]
    estimates = (
        Estimate(math.exp(stats.tmean(side)), stats.sem(side), len(side) - 1)
        for side in (base, new)
    )
    welch = stats.ttest_ind(new, base, equal_var=False).confidence_interval()
    assert [math.log(end) for end in unpaired_ratio(*estimates).interval(0.05)] == pytest.approx(
        list(welch)
    )
