"""The settings that tuning may choose from, and the choice among predicted rates."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ddp_bench.analysis.search.pick import SPARE, cheapest
from ddp_bench.analysis.simulation.simulate import predict
from ddp_bench.base.records.profile import Profile, Resources
from ddp_bench.base.records.settings import Settings

_PREFETCH = (2, 4, 8, 16, 32)
_FEW_WORKERS = 64  # allowed on any machine: remote storage needs many more than there are cores


@dataclass(frozen=True)
class Space:
    """The settings that a search may try."""

    cores: float  # for each rank
    fixed: Mapping[str, Any] = field(default_factory=dict)  # the arguments that the user gave
    pin: bool = False
    allows: Callable[[Settings], bool] = lambda settings: True
    most_workers: int | None = None

    @property
    def pinned(self) -> bool:
        return bool(self.fixed.get("pin_memory", self.pin))

    def workers(self) -> list[int]:
        """The worker counts to choose from: every one up to 8, and then steps of about an
        eighth."""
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
        least = 1 if needs_workers else 0
        return sorted(count for count in counts if least <= count <= most)

    def at(self, counts: Sequence[int], depths: Sequence[int] = _PREFETCH) -> list[Settings]:
        """The allowed settings at these worker counts, cheapest first. A prefetch of 1 is offered
        only where nothing deeper fits."""
        fixed = self.fixed
        pin = self.pinned
        persistence = (
            [fixed["persistent_workers"]] if "persistent_workers" in fixed else [False, True]
        )
        # Each list of depths is tried only if nothing in the list before it is allowed.
        depth_lists = [[fixed["prefetch_factor"]]] if "prefetch_factor" in fixed else [depths, [1]]
        found = []
        for count, persistent in itertools.product(counts, persistence):
            for depth_list in depth_lists:
                options = [Settings.of(count, depth, persistent, pin) for depth in depth_list]
                if allowed := [option for option in options if self.allows(option)]:
                    found += allowed
                    break
        return sorted(set(found), key=lambda settings: settings.cost)

    def candidates(self, profile: Profile, resources: Resources) -> list[Settings]:
        """The settings worth simulating: no workers far past the need, and no depth without
        stalls."""
        floor_s = max(
            resources.step_s, profile.all_cpu_s / resources.cores, profile.receive_s, 1e-5
        )
        longest_s = profile.making_s + float(profile.cpu_s.max() + profile.wait_s.max()) / 4
        enough = min(3 * longest_s / floor_s + 2, resources.epoch_batches or np.inf)
        counts = self.workers()
        counts = [count for count in counts if count <= enough] or counts[:1]
        if resources.fetch_batches > 1:  # the queue has to hold all that the loop fetches at once
            return self.at(counts, sorted({*_PREFETCH, resources.fetch_batches}))
        uneven = profile.cpu_s.std() + profile.wait_s.std() > profile.making_s / 4
        return self.at(counts, _PREFETCH if uneven else _PREFETCH[:2])


def predicted_rates(
    profile: Profile, resources: Resources, candidates: Sequence[Settings]
) -> dict[Settings, float]:
    """The model's batches a second for each candidate."""
    return dict(zip(candidates, predict(profile, resources, candidates).tolist(), strict=True))


def with_headroom(profile: Profile, resources: Resources) -> Profile:
    """Where the step is the limit, plan for batches that take a fifth longer than they did."""
    if not resources.step_s or is_cpu_bound(profile, resources):
        return profile
    names = "cpu_s", "wait_s", "slower_cpu_s", "slower_wait_s"
    return replace(profile, **{name: getattr(profile, name) * SPARE for name in names})


def is_cpu_bound(profile: Profile, resources: Resources) -> bool:
    """Whether the cores are too few to load and step at the step's own rate."""
    return (profile.all_cpu_s + resources.step_cpu_s) / resources.cores > resources.step_s


def best_guess(space: Space, profile: Profile, resources: Resources) -> Settings | None:
    """The setting with workers that the model predicts to be best."""
    candidates = [each for each in space.candidates(profile, resources) if each.num_workers]
    return cheapest(predicted_rates(with_headroom(profile, resources), resources, candidates))
