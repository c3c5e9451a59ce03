"""Predict, then confirm. docs/tuning.md has the reasoning; this knows nothing of processes."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from ddp_bench.model.simulate import predict
from ddp_bench.schema.profile import Resources
from ddp_bench.schema.settings import Settings
from ddp_bench.search import knee
from ddp_bench.search.evidence import Evidence, Result
from ddp_bench.search.space import Space, cheapest, with_headroom

_MOST_TRIALS = 8
_AS_GOOD = 0.97  # for the user's own settings to be kept
_GOOD_WITHOUT_WORKERS = 0.985
_FEW_STALLS = 6  # too few to tell how often they come
_NOT_WORTH_SENDING_S = 2e-4  # taking a batch from a worker costs more than making this one


class Lab(Protocol):
    @property
    def resources(self) -> Resources: ...

    def measure(self, settings: Settings, stepped: bool = True) -> Result | None:
        """None if the setting failed or is unsafe. Raises `TimeoutError` once time is up."""


@dataclass(frozen=True)
class Outcome:
    settings: Settings | None  # None: nothing worked
    confirmed: bool = True  # False: time ran out, and this is only the prediction
    kept: bool = False  # the given settings were as good


def tune(
    lab: Lab, space: Space, given: Settings | None = None, slow_start: bool = False
) -> Outcome:
    """`slow_start`: workers are known to take seconds to start, unless they persist."""
    search = _Search(lab, space, slow_start)
    try:
        pick = search.find()
    except TimeoutError:
        return search.best_so_far()
    with suppress(TimeoutError):
        if pick and given and (given == pick or search.is_as_good(given, pick)):
            return Outcome(given, kept=True)
    return Outcome(pick)


class _Search:
    def __init__(self, lab: Lab, space: Space, slow_start: bool) -> None:
        self._lab, self._space, self._slow_start = lab, space, slow_start
        self._results: list[Result] = []
        self._trials = self._failures = 0
        self._no_workers = Settings.of(0, pin=space.pinned)

    @property
    def _seen(self) -> Evidence:
        return Evidence(self._results, self._lab.resources)

    def find(self) -> Settings | None:
        self._measure(self._no_workers)
        if zero := self._zero():
            quick = zero.profile and zero.profile.making_s < _NOT_WORTH_SENDING_S
            if quick or self._seen.at_ceiling(zero, _GOOD_WITHOUT_WORKERS):
                return zero.settings
        self._probe()
        while self._trials < _MOST_TRIALS and (pick := self._predicted()):
            result = self._seen.result(pick) or self._measure(pick)
            if result and self._seen.contradicts(result):
                return self._by_measuring()
            if result and self._predicted() == pick:
                return pick
        return self._measured_best()

    def best_so_far(self) -> Outcome:
        seen = self._seen
        trusted = seen.results and not (self._failures or any(map(seen.contradicts, seen.results)))
        pick = (self._predicted() if trusted else None) or self._measured_best()
        return Outcome(pick, confirmed=seen.result(pick) is not None)

    def is_as_good(self, given: Settings, pick: Settings) -> bool:
        theirs, ours = self._seen.result(given) or self._measure(given), self._seen.result(pick)
        if not (theirs and ours and self._space.allows(given)):
            return False
        return self._seen.ratio(theirs, ours) >= _AS_GOOD

    def _measure(self, settings: Settings, stepped: bool = True) -> Result | None:
        self._trials += 1
        if result := self._lab.measure(settings, stepped):
            self._results.append(result)
            if self._seen.first_reads_slower():  # the dataset is small, and is now cached
                self._results = [one for one in self._results if not one.first_read]
                self._measure(self._no_workers)
        elif settings.num_workers:  # fewer may work; after three failures, none will
            self._failures += 1
            most = settings.num_workers // 2 if self._failures < 3 else 0
            self._space = replace(self._space, most_workers=most)
        return result

    def _zero(self) -> Result | None:
        """The run without workers, where that may be the answer."""
        allowed = 0 in self._space.workers() and self._space.allows(self._no_workers)
        return self._seen.result(self._no_workers) if allowed else None

    def _probe(self) -> None:
        """Workers at full speed, to learn what they cost and to meet rare stalls."""
        space, resources = self._space, self._lab.resources
        counts = [count for count in space.workers() if count]
        if self._slow_start and counts and not self._measure(Settings.of(1), stepped=False):
            return
        wanted, stepped = space.cores, True
        if (profile := self._seen.profile()) and (guess := self._predicted(workers_only=True)):
            saturating = math.ceil(space.cores * profile.making_s / max(profile.all_cpu_s, 1e-9))
            more = min(2 * guess.num_workers, saturating) if resources.step_s else 0
            wanted = max(guess.num_workers, more)
            stepped = (
                profile.all_cpu_s / resources.cores >= resources.step_s
            )  # it would slow nothing
        options = space.at([n for n in counts if n <= wanted] or counts[:1], [2 if stepped else 4])
        options.sort(key=lambda one: (one.num_workers, one.persistent_workers == self._slow_start))
        for _ in range(3 if options else 0):
            if not self._measure(options[-1], stepped) or not 0 < self._seen.stalls() < _FEW_STALLS:
                break

    def _predicted(self, workers_only: bool = False) -> Settings | None:
        """The model's pick, or a measured setting that is all but the same."""
        seen, resources = self._seen, self._lab.resources
        if (profile := seen.profile()) is None:  # a loader that cannot be looked into
            counts = [
                count for count in self._space.workers() if 0 < count <= max(1, resources.cores)
            ]
            return next(iter(self._space.at(counts[-1:], [2])), None)
        candidates = [one for one in self._space.candidates(profile, resources) if one.num_workers]
        zero = None if workers_only else self._zero()
        if not candidates:
            return zero.settings if zero else None
        rates = predict(with_headroom(profile, resources), resources, candidates)
        best, predicted = cheapest(candidates, rates), dict(zip(candidates, rates, strict=True))
        alike = (
            tried
            for tried in (one.settings for one in seen.results if one.stepped)
            if tried.num_workers <= 1.15 * best.num_workers
            and tried.queued_batches <= 2 * best.queued_batches
            and predicted.get(tried, 0.0) >= 0.99 * predicted[best]
        )
        pick = min(alike, key=lambda one: one.cost, default=best)
        ours = seen.result(pick) or next((r for r in seen.results if r.settings.num_workers), None)
        if not (zero and ours and ours.stepped):
            return pick
        if ours.settings != pick and seen.contradicts(ours):  # its rate says little of the pick's
            return pick
        return zero.settings if seen.ratio(zero, ours, pick) >= _GOOD_WITHOUT_WORKERS else pick

    def _by_measuring(self) -> Settings | None:
        while self._trials < _MOST_TRIALS and (workers := self._next_count()):
            if not (shapes := self._shapes(workers)):
                break
            self._measure(cheapest(list(shapes), np.array(list(shapes.values()))))
        return self._measured_best()

    def _shapes(self, workers: int) -> dict[Settings, float]:
        """The predicted rate of each prefetch and persistence at this count."""
        options, profile = self._space.at([workers]), self._seen.profile()
        rates = predict(profile, self._lab.resources, options) if profile else np.ones(len(options))
        return dict(zip(options, rates, strict=True))

    def _did_justice(self, settings: Settings) -> bool:
        """Whether its rate says what so many workers can do, or only that they start slowly."""
        shapes = self._shapes(settings.num_workers)
        return settings not in shapes or shapes[settings] >= 0.95 * max(shapes.values())

    def _next_count(self) -> int | None:
        seen = self._seen
        tried = seen.best_by_workers()
        fair = {count: one for count, one in tried.items() if self._did_justice(one.settings)}
        if not any(fair):
            return max(tried, default=None)
        making_s = min((one.making_s for one in seen.profiles), default=0.0)
        at_ceiling = any(map(seen.at_ceiling, fair.values()))
        return knee.next_count(*self._curve(fair), self._space.workers(), making_s, at_ceiling)

    def _measured_best(self) -> Settings | None:
        best = {
            count: one
            for count, one in self._seen.best_by_workers().items()
            if self._space.allows(one.settings) and (count or self._zero())
        }
        return best[knee.knee(*self._curve(best))].settings if best else None

    def _curve(self, results: dict[int, Result]) -> tuple[dict[int, float], list[int]]:
        full = [count for count, one in results.items() if self._seen.contradicts(one)]
        return {count: one.rate for count, one in results.items()}, full
