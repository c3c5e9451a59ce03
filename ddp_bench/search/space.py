"""The settings that tuning may choose from, and the choice among predicted rates."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ddp_bench.model.simulate import predict
from ddp_bench.schema.profile import Profile, Resources
from ddp_bench.schema.settings import Settings
from ddp_bench.schema.trace import Array
from ddp_bench.search.pick import SPARE

_PREFETCH = (2, 4, 8, 16, 32)
_FOR_FEWER_WORKERS = 0.015  # of the rate, given up at most
_FOR_LESS_MEMORY = 0.005
_FEW_WORKERS = 64  # allowed on any machine: remote storage needs many more than there are cores


@dataclass(frozen=True)
class Space:
    cores: float  # for each rank
    fixed: Mapping[str, Any] = field(default_factory=dict)  # the user's word, by argument
    pin: bool = False
    allows: Callable[[Settings], bool] = lambda settings: True
    most_workers: int | None = None

    @property
    def pinned(self) -> bool:
        return bool(self.fixed.get("pin_memory", self.pin))

    def workers(self) -> list[int]:
        """Every count up to 8, and then steps of about an eighth."""
        if "num_workers" in self.fixed:
            return [self.fixed["num_workers"]]
        most = (
            max(_FEW_WORKERS, int(2 * self.cores))
            if self.most_workers is None
            else self.most_workers
        )
        ladder = {round(8 * 1.125**step) for step in range(45)}
        counts = {*range(9), *ladder, max(1, int(self.cores)), most}
        needs_workers = self.fixed.get("prefetch_factor") or self.fixed.get("persistent_workers")
        return sorted(count for count in counts if bool(needs_workers) <= count <= most)

    def at(self, counts: Sequence[int], depths: Sequence[int] = _PREFETCH) -> list[Settings]:
        """Cheapest first. A prefetch of 1 is for when nothing else fits."""
        fixed, pin = self.fixed, self.pinned
        persistence = (
            [fixed["persistent_workers"]] if "persistent_workers" in fixed else [False, True]
        )
        found = []
        for count, persistent in itertools.product(counts, persistence):
            for options in (
                ([fixed["prefetch_factor"]],) if "prefetch_factor" in fixed else (depths, [1])
            ):
                fitting = [Settings.of(count, depth, persistent, pin) for depth in options]
                if fitting := list(filter(self.allows, fitting)):
                    found += fitting
                    break
        return sorted(set(found), key=lambda one: one.cost)

    def candidates(self, profile: Profile, resources: Resources) -> list[Settings]:
        """Leaves out what cannot help: workers far past the need, and depth with no stalls."""
        floor_s = max(
            resources.step_s, profile.all_cpu_s / resources.cores, profile.receive_s, 1e-5
        )
        longest_s = profile.making_s + float(profile.cpu_s.max() + profile.wait_s.max()) / 4
        enough = min(3 * longest_s / floor_s + 2, resources.epoch_batches or np.inf)
        counts = self.workers()
        counts = [count for count in counts if count <= enough] or counts[:1]
        return self.at(counts)


def cheapest(candidates: Sequence[Settings], rates: Array) -> Settings:
    """The fewest workers that come near the best, and then the least memory."""
    workers = np.array([one.num_workers for one in candidates])
    own = workers == workers[rates >= (1 - _FOR_FEWER_WORKERS) * rates.max()].min()
    good = own & (rates >= (1 - _FOR_LESS_MEMORY) * rates[own].max())
    return min((candidates[at] for at in map(int, np.flatnonzero(good))), key=lambda one: one.cost)


def with_headroom(profile: Profile, resources: Resources) -> Profile:
    """Where the step is the limit, plan for batches that take a fifth longer than they did."""
    if not resources.step_s or profile.all_cpu_s / resources.cores > resources.step_s:
        return profile
    names = "cpu_s", "wait_s", "slower_cpu_s", "slower_wait_s"
    return replace(profile, **{name: getattr(profile, name) * SPARE for name in names})


def best_guess(space: Space, profile: Profile, resources: Resources) -> Settings | None:
    candidates = [one for one in space.candidates(profile, resources) if one.num_workers]
    if not candidates:
        return None
    return cheapest(candidates, predict(with_headroom(profile, resources), resources, candidates))
