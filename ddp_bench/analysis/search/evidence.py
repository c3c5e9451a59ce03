"""What a search's measurements have shown, and whether they agree with the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ddp_bench.analysis.search.pick import TOLERANCE
from ddp_bench.analysis.search.space import predicted_rates, with_headroom
from ddp_bench.analysis.simulation.contention import cpu_cost
from ddp_bench.analysis.simulation.simulate import predict
from ddp_bench.base.records.profile import Profile, Resources, pooled
from ddp_bench.base.records.settings import Settings

_AGREES = 0.85  # a run agrees with the model if it reaches this share of the predicted rate
# Busy cores slow each other down. A smaller factor than the first is noise, and hyperthreading
# cannot explain a larger one than the second.
_LEAST_SLOWDOWN = 1.15
_MOST_SLOWDOWN = 1.7


@dataclass(frozen=True)
class Result:
    """One measurement of one setting."""

    settings: Settings
    rate: float  # batches a second, over an epoch
    profile: Profile | None
    stepped: bool = True  # False: the loader was only drained


class Evidence:
    """Holds a search's results so far, and compares them with the model's predictions.

    It keeps each prediction, since a simulation takes milliseconds.
    """

    def __init__(self, results: Sequence[Result], resources: Resources) -> None:
        self.results = results
        self.profiles = [result.profile for result in results if result.profile]
        self.resources = replace(resources, full_load_cost=full_load_cost(self.profiles))
        self._contradicts: dict[int, bool] = {}
        self._rates: dict[tuple[bool, Settings], float] = {}

    @cached_property
    def measured(self) -> dict[Settings, Result]:
        """For each setting, its runs with the step combined into one result."""
        runs: dict[Settings, list[Result]] = {}
        for result in self.results:
            if result.stepped:
                runs.setdefault(result.settings, []).append(result)
        return {
            settings: replace(own[-1], rate=len(own) / sum(1 / run.rate for run in own))
            for settings, own in runs.items()
        }

    @cached_property
    def profile(self) -> Profile | None:
        """The costs of all runs pooled, without the delays that more workers caused each other."""

        def uncrowded(profile: Profile) -> Profile:
            more_s = 0.0
            if self._crowded(profile):
                more_s = profile.typical_wait_s - self._base.typical_wait_s
            cost = cpu_cost(profile.core_load, self.resources)
            wait_s = np.maximum(0, profile.wait_s - more_s)
            return replace(profile, wait_s=wait_s, cpu_s=profile.cpu_s / cost, core_load=0.0)

        if not self.profiles:
            return None
        return pooled([uncrowded(profile) for profile in self.profiles]).with_handoff()

    @cached_property
    def stalls(self) -> int:
        """The number of stalls seen; 0 if they cost too little to matter."""
        if (profile := self.profile) is None:
            return 0
        calm = profile.without_stalls()
        if profile.making_s - calm.making_s < 0.05 * max(calm.making_s, self.resources.step_s):
            return 0
        return int((profile.cpu_s != calm.cpu_s).sum() + (profile.wait_s != calm.wait_s).sum())

    def predicted(
        self, candidates: Sequence[Settings], headroom: bool = False
    ) -> dict[Settings, float]:
        """The model's rates, from all runs' costs. With no costs to go by, all are equal."""
        if (profile := self.profile) is None:
            return dict.fromkeys(candidates, 1.0)
        if new := [each for each in candidates if (headroom, each) not in self._rates]:
            profile = with_headroom(profile, self.resources) if headroom else profile
            for settings, rate in predicted_rates(profile, self.resources, new).items():
                self._rates[headroom, settings] = rate
        return {settings: self._rates[headroom, settings] for settings in candidates}

    def at_ceiling(self, result: Result, tolerance: float = 2 * TOLERANCE) -> bool:
        """Whether the run was about as fast as the step can go with no loader."""
        return result.rate * self.resources.step_s >= 1 - tolerance

    def contradicts(self, result: Result) -> bool:
        """Whether something that the model does not know is holding the workers back."""
        if not (result.stepped and result.settings.num_workers) or self.at_ceiling(result):
            return False
        if (own := result.profile) is None:
            return True
        if id(own) not in self._contradicts:
            # The runs contradict the model if a batch's CPU time grew by more than busy cores
            # explain, if its wait grew, or if the rate fell short. Stalls make a short run noisier.
            explained = max(1.5, cpu_cost(own.core_load, self.resources) / _AGREES)
            usual_s = max(explained * self._base.mean_cpu_s, own.making_s / 2)
            slowed = own.workers >= 4 and own.mean_cpu_s > usual_s
            expected = predict(own, self.resources, [result.settings])[0]
            fell_short = result.rate < _AGREES ** (3 if self.stalls else 1) * expected
            self._contradicts[id(own)] = bool(self._crowded(own) or slowed or fell_short)
        return self._contradicts[id(own)]

    def ratio(self, first: Result, second: Result, instead: Settings | None = None) -> float:
        """The first's rate over the second's, or over that of a similar setting `instead`.

        Two short runs differ by chance, while the model gives both the same batches. So the model
        decides, unless the runs contradict it.
        """
        measured = first.rate / second.rate
        if self.profile is None or any(map(self.contradicts, (first, second))):
            return measured
        tried = [first.settings, second.settings, instead or second.settings]
        rates = self.predicted(tried)
        first_rate, second_rate, instead_rate = (rates[settings] for settings in tried)
        predicted = first_rate / second_rate
        agree = _AGREES < measured / predicted < 1 / _AGREES or self.stalls or self.profile.drifts
        return float((predicted if agree else measured) * second_rate / instead_rate)

    @property
    def _base(self) -> Profile:
        """The profile of the run with the fewest workers, which crowded each other least."""
        return min(self.profiles, key=lambda profile: profile.workers)

    def _crowded(self, profile: Profile) -> bool:
        """Whether batches waited longer with more workers, as they do for a shared disk or lock."""
        allowed_s = 1.12 * self._base.typical_wait_s + 0.1 * profile.mean_cpu_s + 1e-3
        drifts = any(each.drifts for each in self.profiles)
        return profile.workers > 1 and profile.typical_wait_s > allowed_s and not drifts


def full_load_cost(profiles: Sequence[Profile]) -> float:
    """How much more CPU time a batch takes with all cores busy, from the runs with the fewest and
    the most of them busy. A virtual machine often hides its hyperthreads, so we measure this."""
    if not profiles or any(profile.drifts for profile in profiles):
        return 1.0
    by_load = sorted(profiles, key=lambda profile: profile.core_load)
    quiet = by_load[0]
    busy = by_load[-1]
    # Hyperthreads begin to share physical cores once half of all cores are busy.
    low, high = (min(1.0, max(0.0, 2 * profile.core_load - 1)) for profile in (quiet, busy))
    loads_are_alike = high - low < 0.4
    mostly_waits = quiet.mean_cpu_s < quiet.making_s / 4
    if loads_are_alike or mostly_waits:
        return 1.0
    ratio = float(np.median(busy.cpu_s) / max(np.median(quiet.cpu_s), 1e-9))
    if ratio <= _LEAST_SLOWDOWN:
        return 1.0
    return min(_MOST_SLOWDOWN, 1 + (ratio - 1) / (high - low))
