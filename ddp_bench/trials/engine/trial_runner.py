"""Runs one case's loader on a job's ranks, one setting at a time.

A setting comes in, is planned as a `Window` and sent to every rank, and the ranks' traces go back
out as one `Measurement`. On the way, the runner learns what the next runs are planned from: a
batch's cost and size, the step's own time, and how slowly workers start.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import methodcaller
from statistics import fmean
from typing import TYPE_CHECKING, Any, TypeVar

from ddp_bench.analysis.estimates.estimate import estimate, timeline
from ddp_bench.analysis.estimates.profile import profile_of
from ddp_bench.base.errors import JobFailure
from ddp_bench.base.records.case import Case, StepSpec
from ddp_bench.base.records.loader_spec import LoaderSpec
from ddp_bench.base.records.profile import Profile, Resources, pooled
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trace import SpeedUp, Trace, Window
from ddp_bench.base.records.trial import Observation, RankTimeline
from ddp_bench.base.telemetry.sharing import cores_per_rank
from ddp_bench.loader.safety.memory_budget import MemoryBudget
from ddp_bench.loader.safety.policy import SafetyPolicy
from ddp_bench.trials.engine.slow_start_search import START_BATCHES, SlowStartSearch
from ddp_bench.trials.engine.windows import BURSTS, WindowPlanner
from ddp_bench.trials.measure.slow_start import SlowStart
from ddp_bench.trials.ranks.executor import Executor

if TYPE_CHECKING:
    from ddp_bench.trials.measure.rank import Rank

T = TypeVar("T")

_SAMPLE_S = 0.1  # the time to spend on making batches to replay through a real step
_MOST_SAMPLE_BATCHES = 8  # and the most such batches
_REHEARSAL_S = 10.0  # the most to spend on filling a dataset's cache before a run
_QUICK_S = 1e-3  # batches that are cheaper than this are too noisy to show a slow start
_POOLED_RUNS = 16  # the latest runs whose costs are pooled


@dataclass(frozen=True)
class Measurement:
    """All that one run of a loader told."""

    window: Window
    step: StepSpec  # the one that really ran, which may be a stand-in
    observation: Observation
    profile: Profile | None
    timeline: tuple[RankTimeline, ...]
    first_read: bool  # some of its samples had not been read before
    worker_cores: int | None  # the fewest cores that a worker was allowed
    active_workers: int | None  # those that made a batch; a stream may have fewer shards


class TrialRunner:
    """Has a case's ranks run their loaders at a given setting, and combines what they measured.

    Creating it has every rank build its loader and describe it, which may raise `JobFailure`.

    `make` builds the data where the case's name for it does not. `reader` is an executor for the
    tasks that read the dataset without workers, where `executor`'s own ranks must not.
    """

    def __init__(
        self,
        executor: Executor,
        case: Case,
        make: Callable[[], Any] | None = None,
        *,
        deadline: float | None = None,
        max_memory: int | None = None,
        reader: Executor | None = None,
    ) -> None:
        self.case = case
        self.deadline = deadline
        self._executor = executor
        self._reader = reader
        self._make = make
        self._warm = False  # the ranks' real step has been warmed up
        self._cache_filled = False  # a run without workers has filled the dataset's own cache
        self.specs: list[LoaderSpec] = self.call(lambda rank: rank.describe(case))
        self.measurements: list[Measurement] = []
        self.why_uneven: str | None = None  # how the ranks' epochs differ in length
        self.memory = MemoryBudget(self.specs, max_memory)
        self.safety = SafetyPolicy(self.specs, self._stream_repeats)
        self._windows = WindowPlanner(self.specs[0].stream, case.variant.accumulation or 1)
        self._step_samples: float | None = None  # the samples in one step, on all ranks
        self._profile: Profile | None = None
        self._slow_start = SlowStartSearch(self._windows, self._observe, self._skip, self.time_left)

        lengths = [spec.epoch_batches for spec in self.specs if spec.epoch_batches is not None]
        if case.variant.sampler != "exact":
            self._check_even(lengths)
        cores, sharing = cores_per_rank([spec.place for spec in self.specs])
        length = min(lengths, default=None)
        self.resources = Resources(cores, sharing, length, fetch_batches=case.fetch_batches)
        if case.step.kind == "emulated":
            self._emulates(case.step.emulated_s(self.specs[0].batch_size or case.batch_size))

    @property
    def ceiling(self) -> float | None:
        """The step's samples/s with no loader running."""
        samples = self._step_samples
        step_s = self.resources.step_s
        return samples / step_s if samples and step_s else None

    def call(self, task: Callable[[Rank], T], reads: bool = False) -> list[T]:
        """Runs `task` on every rank. `reads` says that it reads the dataset without workers."""
        case = self.case
        make = self._make

        def run(rank: Rank) -> T:
            rank.state(case, make)
            return task(rank)

        try:
            executor = self._reader if reads and self._reader else self._executor
            return executor.call(run, self.deadline)
        except JobFailure:
            self._warm = False  # the next call may meet new ranks
            raise

    def time_step(self, seconds: float) -> None:
        """Warms a real step up, and the first time finds its ceiling."""
        if self._warm or self.case.step.kind not in ("model", "user"):
            return
        case = self.case
        timed = bool(self.resources.step_s)
        pace_s = self._windows.pace_s(Settings(), self.resources, self.profile(), stepped=False)
        batches = max(1, min(_MOST_SAMPLE_BATCHES, int(_SAMPLE_S / pace_s)))
        # The batches to replay are read without workers only if that is known to work here.
        readable = any(not seen.window.settings.num_workers for seen in self.measurements)
        source = Settings() if readable and not self._reader else Settings.of(1, 1, True)
        sample = Window(source, batches, stepped=False, fork=True)
        timing_s = 0.0 if timed else seconds
        ceilings = self.call(lambda rank: rank.time_ceiling(case, timing_s, sample))
        self._forget_used_stream()
        self._warm = True
        if not timed:
            devices = [ceiling.device_s for ceiling in ceilings if ceiling.device_s]
            self._step_samples = sum(ceiling.samples for ceiling in ceilings)
            self.resources = replace(
                self.resources,
                step_s=max(ceiling.step_s for ceiling in ceilings),
                step_cpu_s=fmean(ceiling.cpu_s for ceiling in ceilings),
                device_s=fmean(devices) if devices else None,
            )

    def pilot(self, settings: Settings) -> Measurement:
        """Makes the shortest run, with no step, to learn the sizes and the pace."""
        return self.run(settings, 0.0, stepped=False, bursts=1)

    def warm_up_in_process(self) -> None:
        """Reads some batches without workers, so that later runs are warm.

        Call it after the pilot.
        """
        pace_s = self._windows.pace_s(Settings(), self.resources, self.profile(), stepped=False)
        batches = min(START_BATCHES - 1, int(self._slow_start.allowed_s() / 4 / pace_s))
        if batches and pace_s > _QUICK_S and not (self.dataset_has_cache or self._reader):
            self.run(Settings(), 0.0, stepped=False, bursts=batches)

    def observe(self, settings: Settings, seconds: float = 1.0) -> Observation:
        """Runs the setting once, after a pilot if this is the first run of all."""
        if not self.measurements:
            self.pilot(settings)
        return self.run(settings, seconds).observation

    def run(
        self,
        settings: Settings,
        seconds: float,
        *,
        stepped: bool = True,
        bursts: int = BURSTS,
        fork: bool = False,
    ) -> Measurement:
        """Runs a fresh loader, with a steady part of about `seconds` and at least `bursts` bursts.

        Without `stepped` the loader is only drained. With `fork`, persistent workers are forked
        whatever the start method, since their start is not timed.
        """
        if lack := self.memory.lacks(settings):
            raise JobFailure(lack, status="skipped")
        if stepped:
            self.time_step(min(seconds, 1.0))
        if settings.num_workers and self._cache_filled:  # or workers would inherit the cache
            self.call(lambda rank: rank.forget_data())
            self._executor.close()
            self._warm = False
            self._cache_filled = False
            return self.run(settings, seconds, stepped=stepped, bursts=bursts, fork=fork)
        case = self.case
        is_first_timed = settings.num_workers and seconds and not self._slow_start.found
        if is_first_timed and (probe := self._find_slow_start(settings, seconds, stepped, bursts)):
            return probe
        # The reader's processes do not have the user's real step, so they emulate it.
        if not settings.num_workers and self._reader and case.step.kind == "user" and stepped:
            step_s = self.resources.step_s
            cpu_s = self.resources.step_cpu_s
            stand_in = StepSpec(kind="emulated", seconds=step_s, cpu_seconds=min(cpu_s, step_s))
            case = case.model_copy(update={"step": stand_in})
        window = replace(self._plan(settings, seconds, stepped, bursts), fork=fork)
        reads = not settings.num_workers
        traces = self.call(lambda rank: rank.observe(case, window), reads)
        self._forget_used_stream()
        return self._learn(window, case.step, traces)

    def try_speed_up(self, settings: Settings, seconds: float, speed_up: SpeedUp) -> Observation:
        """Runs the loader as `run --tune` would. Nothing is learnt from that run."""
        case = self.case
        length = self.resources.epoch_batches
        window = replace(self._plan(settings, seconds, True, BURSTS), speed_up=speed_up)
        traces = self.call(lambda rank: rank.observe(case, window))
        self._skip(window)
        device_s = self.resources.device_s if case.step.kind != "emulated" else None
        return estimate(traces, self.specs, settings.num_workers, length, device_s)

    def expected_s(self, settings: Settings, seconds: float, bursts: int = BURSTS) -> float:
        """Estimates how long `run` would take."""
        window = self._plan(settings, seconds, True, bursts)
        profile = self.profile()
        pace_s = self._windows.pace_s(settings, self.resources, profile, stepped=True)
        batches = 2 * window.batches if window.rehearse else window.batches
        if settings.persistent_workers:  # they are warmed up first
            batches += settings.num_workers * window.slow_batches
        if not window.whole:  # each worker finishes one more batch as it stops
            batches += settings.num_workers
        seconds = batches * pace_s + 0.15
        if profile and settings.num_workers:
            seconds += settings.num_workers * (profile.fork_s + profile.stop_s)
            seconds += profile.boot_cpu_s + profile.boot_wait_s
        return seconds

    def profile(self) -> Profile | None:
        """The costs seen in all runs so far."""
        return self._profile

    def time_left(self) -> float:
        return math.inf if self.deadline is None else self.deadline - time.monotonic()

    @property
    def dataset_has_cache(self) -> bool:
        """Whether the dataset keeps what it has read in the memory of the process that read it."""
        return any(spec.facts.caches for spec in self.specs)

    def _plan(self, settings: Settings, seconds: float, stepped: bool, bursts: int) -> Window:
        """Plans a run. A dataset that caches its samples gets a whole second epoch, if time
        allows."""
        resources = self.resources
        profile = self.profile()
        slow = 1
        if settings.num_workers:
            pace_s = self._windows.pace_s(settings, resources, profile, stepped)
            slow = self._slow_start.batches_to_leave_out(pace_s * settings.num_workers)
        window = self._windows.plan(settings, seconds, resources, profile, stepped, bursts, slow)
        keeps_cache = settings.persistent_workers or not settings.num_workers
        length = self.resources.epoch_batches
        first = next(iter(self.measurements), None)
        if not (self.dataset_has_cache and stepped and keeps_cache and length and first):
            return window
        # Only a whole epoch shows whether the cache holds it.
        cold_s = length * first.observation.steady_batch_s / max(1, settings.num_workers)
        if self.specs[0].stream or cold_s > min(_REHEARSAL_S, self.time_left() / 2):
            return window
        return Window(settings, length, whole=True, sample_memory_at=length, rehearse=True)

    def _find_slow_start(
        self, settings: Settings, seconds: float, stepped: bool, bursts: int
    ) -> Measurement | None:
        """Looks for the workers' slow start before a run. If that run could show it too, it has
        been made, and this returns its measurement."""
        search = self._slow_start
        profile = self.profile()
        if not profile or profile.making_s < _QUICK_S or self.dataset_has_cache:
            search.found = SlowStart()  # none would show
            return None
        if not (stepped or self.specs[0].stream):
            probe = self._plan(settings, seconds, stepped, bursts)
            if made := search.look_during(probe, profile.making_s):
                window, traces = made
                return self._learn(window, self.case.step, traces)
        workers = min(settings.num_workers, 2 if self.resources.cores >= 2 else 1)
        search.look_with(workers, profile.making_s)
        return None

    def _observe(self, window: Window) -> list[Trace]:
        """Runs a window with workers on every rank."""
        traces = self.call(methodcaller("observe", self.case, window))
        self._forget_used_stream()
        return traces

    def _skip(self, window: Window) -> None:
        """Moves on past the samples of a run from which nothing else is learnt."""
        self._windows.learn(window, window.batches, None, self.resources.epoch_batches)

    def _learn(self, window: Window, step: StepSpec, traces: Sequence[Trace]) -> Measurement:
        """Turns a run's traces into a measurement, and updates what later runs are planned from."""
        workers = window.settings.num_workers
        counts = [len(t.arrived_s) for t in traces]
        if self.specs[0].stream and not all(trace.cut_short for trace in traces):
            self.resources = replace(self.resources, epoch_batches=min(counts))
        self._check_even(counts)
        length = self.resources.epoch_batches
        real_step = window.stepped and step.kind != "emulated"
        device_s = self.resources.device_s if real_step else None
        observation = estimate(traces, self.specs, workers, length, device_s)
        timed_later = window.settings.persistent_workers or not observation.whole
        if self._slow_start.found and workers and timed_later:
            error = self._slow_start.found.error_after(window.slow_batches)
            observation = observation.model_copy(update={"unsettled": error or None})
        self.memory.learn(traces)
        self.safety.learn(window.settings, observation, traces)
        if window.stepped and step == self.case.step:
            self._correct_ceiling(observation)
        self._cache_filled = (
            self.dataset_has_cache and window.stepped and not (workers or self._reader)
        )

        first_read = self._windows.learn(window, min(counts), observation.steady_batch_s, length)
        records = [trace.made for trace in traces if trace.made is not None and trace.made.size]
        cores = min((int(made["cores"].min()) for made in records), default=None)
        active = max((len(set(made["worker"])) for made in records), default=None)
        if profile := profile_of(traces, window.settings):
            busy = observation.cpu_s / observation.seconds / len(traces) / self.resources.cores
            profile = replace(profile, core_load=min(1.0, busy))
        measurement = Measurement(
            window=window,
            step=step,
            observation=observation,
            profile=profile,
            timeline=timeline(traces),
            first_read=first_read and not self.dataset_has_cache,
            worker_cores=cores if workers else None,
            active_workers=active if workers and self.specs[0].stream else None,
        )
        self.measurements.append(measurement)
        profiles = [seen.profile for seen in self.measurements if seen.profile]
        warm = profiles[1:] or profiles  # the first run was cold
        self._profile = pooled(warm[-_POOLED_RUNS:]) if warm else None
        return measurement

    def _correct_ceiling(self, observation: Observation) -> None:
        """Corrects the step's time from a run.

        An emulated step's length may follow the batch, and a real one may have been timed while
        slow.
        """
        self._step_samples = observation.samples / observation.batches
        steps = observation.epoch_samples / self._step_samples
        if self.case.step.kind == "emulated" and observation.busy_s:
            self._emulates(observation.busy_s / steps)
        elif (batch_s := observation.epoch_s / steps) < self.resources.step_s:
            self.resources = replace(self.resources, step_s=batch_s)

    def _emulates(self, step_s: float) -> None:
        """Sets the length of an emulated step."""
        cpu_s = min(self.case.step.cpu_seconds or 0.0, step_s)
        self.resources = replace(self.resources, step_s=step_s, step_cpu_s=cpu_s)

    def _stream_repeats(self) -> str | None:
        case = self.case
        reasons = self.call(lambda rank: rank.stream_repeats(case), reads=True)
        return next(filter(None, reasons), None)

    def _forget_used_stream(self) -> None:
        """Has the ranks build their data again, if it is a stream that reading uses up."""
        if self.safety.handles:
            self.call(lambda rank: rank.forget_data())

    def _check_even(self, counts: Sequence[int]) -> None:
        """Fails the run if the ranks have unequal numbers of batches, on which DDP would hang."""
        if len(set(counts)) < 2:
            return
        fewest = min(counts)
        most = max(counts)
        self.why_uneven = (
            f"The ranks have unequal numbers of batches: rank {counts.index(fewest)} has "
            f"{fewest}, and rank {counts.index(most)} has {most} or more. DDP would hang "
            "there: give every rank as many, as DistributedSampler does."
        )
        if self.case.step.kind != "none":
            self._windows.whole_epochs = True  # or a shorter run would pass for a sound one
            raise JobFailure(self.why_uneven)
