"""Searches for the best setting: it predicts them all, and then confirms the few best.

First it asks for a run without workers, and then for a *probe* with workers, which give the costs
of a batch. The queue model then picks a setting, and that is run with its *rivals*. If a run
contradicts the model, the search goes on by measurement alone, in `knee.py`.

It knows nothing of processes or clocks. Whoever drives it asks for a setting, measures that, and
tells the result.
"""

import math
from dataclasses import dataclass, replace

from ddp_bench.analysis.search import knee
from ddp_bench.analysis.search.evidence import Evidence, Result
from ddp_bench.analysis.search.pick import TOLERANCE, cheapest
from ddp_bench.analysis.search.space import Space, is_cpu_bound
from ddp_bench.analysis.simulation.contention import contention
from ddp_bench.base.records.profile import Resources
from ddp_bench.base.records.settings import Settings

_MOST_TRIALS = 8  # in a whole search
_MOST_FAILURES = 3  # after so many failures with workers, no more workers are tried
_MOST_PROBES = 3  # the runs that may be spent on meeting rare stalls
_FEW_STALLS = 6  # fewer stalls than this do not tell how often they come
_NOT_WORTH_SENDING_S = 2e-4  # taking a batch from a worker costs more than making one this quick
_NOISE = 0.04  # the share by which two short runs differ by chance
_RIVAL = 0.75  # a rival is run if it is predicted to reach this share of the pick's rate


@dataclass(frozen=True)
class Proposal:
    """The setting that the search wants measured next."""

    settings: Settings
    stepped: bool = True  # False: only drain the loader, to see many batches' costs quickly


@dataclass(frozen=True)
class Outcome:
    """The setting that the search ended on."""

    settings: Settings | None  # None: nothing worked
    confirmed: bool = True  # False: it was only predicted
    kept: bool = False  # it is the given setting, which was as good as any


class Search:
    """Proposes the next setting to measure from the results so far, and names the best at the end.

    `given` is the user's own setting, which is kept if it is as good as the pick.

    `slow_start` says that workers take seconds to start, unless they persist. A `live` search is
    one inside a training loop: it never asks for zero workers, or for a run without the step.
    """

    def __init__(
        self,
        space: Space,
        given: Settings | None = None,
        slow_start: bool = False,
        live: bool = False,
    ) -> None:
        self._space = space
        self._given = given
        self._slow_start = slow_start
        self._live = live
        self._results: list[Result] = []
        self._seen: tuple[Resources, Evidence] | None = None
        self._failed: list[Settings] = []
        self._no_workers = Settings.of(0, pin=space.pinned)

    def tell(self, result: Result) -> None:
        self._results.append(result)
        self._seen = None

    def tell_failure(self, settings: Settings) -> None:
        """The setting failed or is unsafe. Fewer workers may work; after three, none will."""
        self._failed.append(settings)
        if settings.num_workers and settings != self._given:
            failures = sum(failed.num_workers > 0 for failed in self._failed)
            most = settings.num_workers // 2 if failures < _MOST_FAILURES else 0
            self._space = replace(self._space, most_workers=most)

    def ask(self, resources: Resources) -> Proposal | None:
        """What to measure next, or None when the outcome is known."""
        seen = self._evidence(resources)
        if not (self._live or self._tried(seen, self._no_workers)):
            return Proposal(self._no_workers)
        if len(self._results) + len(self._failed) < _MOST_TRIALS and not self._zero_is_enough(seen):
            if probe := self._probe(seen):
                return probe
            if settings := self._next_candidate(seen):
                return Proposal(settings)
        if self._given and not self._tried(seen, self._given) and self._pick(seen):
            return Proposal(self._given)
        return None

    def outcome(self, resources: Resources) -> Outcome:
        """The best answer so far. It may be asked for at any time, such as when time runs out."""
        seen = self._evidence(resources)
        pick = self._pick(seen)
        if len(self._results) + len(self._failed) >= _MOST_TRIALS and pick not in seen.measured:
            pick = self._measured_best(seen)
        if self._given and pick and self._is_as_good(seen, self._given, pick):
            return Outcome(self._given, kept=True)
        return Outcome(pick, confirmed=pick in seen.measured)

    def _evidence(self, resources: Resources) -> Evidence:
        """The results so far as `Evidence`, which is kept until they or the resources change."""
        if self._seen is None or self._seen[0] != resources:
            self._seen = resources, Evidence(self._results, resources)
        return self._seen[1]

    def _tried(self, seen: Evidence, settings: Settings) -> bool:
        return settings in seen.measured or settings in self._failed

    def _pick(self, seen: Evidence) -> Settings | None:
        """The best setting by what is known so far, whether or not it has been run."""
        if self._zero_is_enough(seen):
            return self._no_workers
        if not seen.results or self._model_failed(seen):
            return self._measured_best(seen)
        pick = self._predicted(seen)
        if pick not in seen.measured:
            return pick or self._measured_best(seen)
        rivals = [rival for rival in self._rivals(seen, pick) if rival in seen.measured]
        return cheapest({settings: seen.measured[settings].rate for settings in (pick, *rivals)})

    def _next_candidate(self, seen: Evidence) -> Settings | None:
        """The next setting to confirm, or None if all that matter have been tried."""
        if self._model_failed(seen):
            workers = self._next_count(seen)
            wanted = [cheapest(self._rates_at(seen, workers))] if workers else []
        else:
            pick = self._predicted(seen)
            wanted = [pick, *self._rivals(seen, pick)] if pick else []
        return next((each for each in wanted if each and not self._tried(seen, each)), None)

    def _model_failed(self, seen: Evidence) -> bool:
        return any(map(seen.contradicts, seen.measured.values()))

    def _zero(self, seen: Evidence) -> Result | None:
        """The run without workers, where that may be the answer."""
        allowed = 0 in self._space.workers() and self._space.allows(self._no_workers)
        return seen.measured.get(self._no_workers) if allowed else None

    def _zero_is_enough(self, seen: Evidence) -> bool:
        """Whether no workers are needed: batches are trivial, or the step is already at its
        best."""
        if not (zero := self._zero(seen)):
            return False
        quick = zero.profile and zero.profile.making_s < _NOT_WORTH_SENDING_S
        return bool(quick or seen.at_ceiling(zero, TOLERANCE))

    def _probe(self, seen: Evidence) -> Proposal | None:
        """Proposes a run of workers at full speed, to learn their costs and to meet rare stalls."""
        space = self._space
        resources = seen.resources
        profile = seen.profile
        counts = [count for count in space.workers() if count]
        probes = [result for result in seen.results if result.settings.num_workers]
        if self._live or not counts or any(failed.num_workers for failed in self._failed):
            return None
        # Where workers start slowly, time the start of the fewest first. That run is not a probe.
        if self._slow_start and not probes:
            return Proposal(min(space.at(counts[:1], [2]) or [Settings.of(1)], key=_cost), False)
        if self._slow_start:
            probes = probes[1:]
        if probes:
            # A probe is repeated only if it met stalls, and too few to tell how often they come.
            settings = {result.settings for result in probes}
            may_repeat = len(settings) == 1 and len(probes) < _MOST_PROBES
            if may_repeat and 0 < seen.stalls < _FEW_STALLS:
                return Proposal(probes[0].settings, probes[0].stepped)
            return None
        wanted = space.cores
        stepped = True
        if profile and (guess := self._predicted(seen, workers_only=True)):
            wanted = guess.num_workers
            cpu_bound = is_cpu_bound(profile, resources)
            # A step would hold the workers back. If there is none, the probe can be a trial too.
            stepped = cpu_bound and not resources.step_s
            if not cpu_bound:  # more workers show where the storage gives out
                saturating = space.cores * profile.making_s / max(profile.all_cpu_s, 1e-9)
                wanted = max(wanted, min(2 * wanted, math.ceil(saturating)))
        options = space.at([n for n in counts if n <= wanted] or counts[:1], [2 if stepped else 4])
        # Take the most workers, which persist only if they are slow to start.
        options.sort(key=lambda s: (s.num_workers, s.persistent_workers == self._slow_start))
        probed = [result.settings for result in seen.results]
        return Proposal(options[-1], stepped) if options and options[-1] not in probed else None

    def _predicted(self, seen: Evidence, workers_only: bool = False) -> Settings | None:
        """The model's pick, or a measured setting that is all but the same."""
        profile = seen.profile
        resources = seen.resources
        space = self._space
        if profile is None:  # a loader that cannot be looked into
            counts = [count for count in space.workers() if 0 < count <= max(1, resources.cores)]
            return next(iter(space.at(counts[-1:], [2])), None)
        candidates = [each for each in space.candidates(profile, resources) if each.num_workers]
        zero = None if workers_only else self._zero(seen)
        rates = seen.predicted(candidates, headroom=True)
        if (best := cheapest(rates)) is None:
            return zero.settings if zero else None
        # A setting that has been run, and is hardly costlier or slower, saves another run.
        alike = (
            tried
            for tried in seen.measured
            if tried.num_workers <= 1.15 * best.num_workers
            and tried.queued_batches <= 2 * best.queued_batches
            and tried.persistent_workers <= best.persistent_workers
            and rates.get(tried, 0.0) >= (1 - TOLERANCE / 2) * rates[best]
        )
        pick = min(alike, key=_cost, default=best)
        with_workers = (run for run in seen.measured.values() if run.settings.num_workers)
        ours = seen.measured.get(pick) or next(with_workers, None)
        if zero and ours and seen.ratio(zero, ours, pick) >= 1 - TOLERANCE:
            return zero.settings
        return pick

    def _rivals(self, seen: Evidence, pick: Settings) -> list[Settings]:
        """The settings that only a measurement can rank against the pick: one on the other side
        of the count at which workers take the step's core, and the pick without its pin thread."""
        profile = seen.profile
        resources = seen.resources
        run = seen.measured.get(pick)
        if not (profile and run and pick.num_workers) or seen.at_ceiling(run):
            return []
        rivals = []
        if profile.pin_s * run.rate > 0.1 and "pin_memory" not in self._space.fixed:
            rivals.append(pick.model_copy(update={"pin_memory": False}))
        counts = [
            n for n in self._space.workers() if n and abs(math.log2(n / pick.num_workers)) <= 1
        ]
        others = [pick.model_copy(update={"num_workers": count}) for count in counts]
        crowding = {other: contention(profile, resources, other).crowding for other in others}
        others = [other for other in others if abs(crowding[other] - crowding[pick]) > 0.1]
        if others := list(filter(self._space.allows, others)):
            nearest = min(others, key=lambda other: abs(other.num_workers - pick.num_workers))
            rates = seen.predicted([pick, nearest])
            if rates[nearest] >= _RIVAL * rates[pick]:
                rivals.append(nearest)
        return rivals

    def _rates_at(self, seen: Evidence, workers: int) -> dict[Settings, float]:
        """The predicted rate of each prefetch and persistence at this count."""
        return seen.predicted(self._space.at([workers]))

    def _next_count(self, seen: Evidence) -> int | None:
        """The next worker count to measure, once the model has been contradicted."""
        fair = {}  # leaves out a run that only shows that its workers start slowly
        for run in sorted(seen.measured.values(), key=lambda run: run.rate):
            rates = self._rates_at(seen, run.settings.num_workers)
            if run.settings not in rates or rates[run.settings] >= 0.95 * max(rates.values()):
                fair[run.settings.num_workers] = run
        fair.pop(0, None)  # one worker may be no faster than none, and two much faster
        if not fair:
            return max(settings.num_workers for settings in seen.measured)
        pick = _cheapest_measured(seen, list(fair.values()))
        assert pick is not None
        return knee.next_count(
            rates={count: run.rate for count, run in fair.items()},
            pick=pick.num_workers,
            saturated=[count for count, run in fair.items() if seen.contradicts(run)],
            allowed=self._space.workers(),
            making_s=min((profile.making_s for profile in seen.profiles), default=0.0),
            at_ceiling=any(map(seen.at_ceiling, fair.values())),
        )

    def _measured_best(self, seen: Evidence) -> Settings | None:
        """The best of the settings that have been run, going by their measured rates alone."""
        runs = [run for run in seen.measured.values() if self._space.allows(run.settings)]
        return _cheapest_measured(
            seen, [run for run in runs if run.settings.num_workers or self._zero(seen)]
        )

    def _is_as_good(self, seen: Evidence, given: Settings, pick: Settings) -> bool:
        """Whether the user's `given` setting was measured to be as fast as the pick."""
        theirs = seen.measured.get(given)
        ours = seen.measured.get(pick)
        if not (theirs and ours and self._space.allows(given)):
            return False
        return given == pick or seen.ratio(theirs, ours) >= 1 - TOLERANCE


def _cheapest_measured(seen: Evidence, runs: list[Result]) -> Settings | None:
    """The cheapest run that is as good as the best.

    A run whose workers already hold each other up cannot have too few of them. So if it fell a
    little short of the best, that was noise, and it gets an allowance.
    """
    best = max((run.rate for run in runs), default=0.0)
    rates = {}
    for run in runs:
        allowance = _NOISE if seen.contradicts(run) else 0.0
        rates[run.settings] = min(best, run.rate * (1 + allowance))
    return cheapest(rates)


def _cost(settings: Settings) -> tuple[int, int, bool, bool]:
    return settings.cost
