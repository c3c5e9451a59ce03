"""What a tuning's runs have shown, and whether that bears the model out."""

from dataclasses import dataclass, replace

import numpy as np

from ddp_bench.model.cold_reads import first_reads_slower
from ddp_bench.model.simulate import predict
from ddp_bench.schema.profile import Profile, Resources, pooled
from ddp_bench.schema.settings import Settings

_AT_CEILING = 0.96
_AGREES = 0.85  # measured over predicted, allowing for a short run's noise


@dataclass(frozen=True)
class Result:
    settings: Settings
    rate: float  # batches a second, over an epoch
    profile: Profile | None
    stepped: bool = True
    first_read: bool = True  # some of its samples had not been read before


@dataclass(frozen=True)
class Evidence:
    results: list[Result]
    resources: Resources

    @property
    def profiles(self) -> list[Profile]:
        return [one.profile for one in self.results if one.profile]

    def result(self, settings: Settings | None) -> Result | None:
        """All of a setting's runs with the step, as one."""
        runs = [one for one in self.results if one.stepped and one.settings == settings]
        if not runs:
            return None
        return replace(runs[-1], rate=len(runs) / sum(1 / one.rate for one in runs))

    def best_by_workers(self) -> dict[int, Result]:
        tried = dict.fromkeys(one.settings for one in self.results)
        results = sorted(filter(None, map(self.result, tried)), key=lambda one: one.rate)
        return {one.settings.num_workers: one for one in results}

    def profile(self) -> Profile | None:
        """All runs' costs, without the waiting that more workers caused each other."""

        def uncrowded(one: Profile) -> Profile:
            more_s = one.typical_wait_s - self._base.typical_wait_s
            return replace(one, wait_s=np.maximum(0, one.wait_s - more_s * self._crowded(one)))

        return pooled(list(map(uncrowded, self.profiles))).with_handoff() if self.profiles else None

    def stalls(self) -> int:
        """The number seen, if they weigh enough to matter."""
        if (profile := self.profile()) is None:
            return 0
        calm = profile.without_stalls()
        if profile.making_s - calm.making_s < 0.05 * max(calm.making_s, self.resources.step_s):
            return 0
        return int((profile.cpu_s != calm.cpu_s).sum() + (profile.wait_s != calm.wait_s).sum())

    def first_reads_slower(self) -> bool:
        first = [one.profile for one in self.results if one.profile and one.first_read]
        again = [one.profile for one in self.results if one.profile and not one.first_read]
        return first_reads_slower(first, again)

    def at_ceiling(self, result: Result, share: float = _AT_CEILING) -> bool:
        return result.rate * self.resources.step_s >= share

    def contradicts(self, result: Result) -> bool:
        """Whether something that the model does not know is holding the workers back."""
        if not (result.stepped and result.settings.num_workers) or self.at_ceiling(result):
            return False
        if (own := result.profile) is None:
            return True
        slowed = own.mean_cpu_s > max(1.5 * self._base.mean_cpu_s, own.making_s / 2)
        expected = predict(own, self.resources, [result.settings])[0]
        fell_short = result.rate < _AGREES ** (3 if self.stalls() else 1) * expected
        return bool(self._crowded(own) or (slowed and own.workers >= 4) or fell_short)

    def ratio(self, one: Result, other: Result, instead: Settings | None = None) -> float:
        """One's rate over the other's, or over a like setting's. Two short runs differ by chance,
        and the model gives both the same luck; so it decides, unless the runs contradict it."""
        measured = one.rate / other.rate
        if (profile := self.profile()) is None or any(map(self.contradicts, (one, other))):
            return measured
        tried = [one.settings, other.settings, instead or other.settings]
        first, second, third = predict(profile, self.resources, tried)
        agree = _AGREES < measured / (first / second) < 1 / _AGREES or self.stalls()
        return float((first / second if agree else measured) * second / third)

    @property
    def _base(self) -> Profile:
        return min(self.profiles, key=lambda one: one.workers)

    def _crowded(self, profile: Profile) -> bool:
        """Whether batches waited longer with more workers, as they do for a shared disk or lock."""
        usual_s = self._base.typical_wait_s
        allowed_s = 1.12 * usual_s + 0.1 * profile.mean_cpu_s + 1e-3
        return profile.workers > 1 and profile.typical_wait_s > allowed_s
