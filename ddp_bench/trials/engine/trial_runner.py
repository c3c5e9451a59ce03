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
from ddp_bench.trials.engine.windows import BURSTS, WindowPlanner
from ddp_bench.trials.measure.slow_start import SlowStart, slow_start_of
from ddp_bench.trials.ranks.executor import Executor

if TYPE_CHECKING:
    from ddp_bench.trials.measure.rank import Rank

T = TypeVar("T")

_SAMPLE_S = 0.1  # the time to spend on making batches to replay through a real step
_MOST_SAMPLE_BATCHES = 8  # and the most such batches
_REHEARSAL_S = 10.0  # the most to spend on filling a dataset's cache before a run
# To see a slow start: each worker's batches, the most time, and the cost below which none matters.
_START_BATCHES = 10  # that are first read to see whether a worker starts slowly
_MOST_START_BATCHES = 80  # if their cost goes on falling
_START_S = 30.0  # the most time to spend on that
_QUICK_S = 1e-3  # batches that are cheaper than this are too noisy to show a slow start
_START_SHARE = 0.25  # of the time left, for that run or for the start of any other


@dataclass(frozen=True)
class Measurement:
    """All that one run of a loader told."""

    window: Window
    step: StepSpec  # that really ran
    observation: Observation
    profile: Profile | None
    timeline: tuple[RankTimeline, ...]
    first_read: bool  # some of its samples had not been read before
    worker_cores: int | None  # the fewest that a worker was allowed
    active_workers: int | None  # that made a batch; a stream may have fewer shards than workers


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
        self._warm = self._cache_filled = False
        self.specs: list[LoaderSpec] = self.call(lambda rank: rank.describe(case))
        self.measurements: list[Measurement] = []
        self.uneven: str | None = None  # how the ranks' epochs differ in length
        self.memory = MemoryBudget(self.specs, max_memory)
        self.safety = SafetyPolicy(self.specs, self._stream_repeats)
        self._windows = WindowPlanner(self.specs[0].stream, case.variant.accumulation or 1)
        self._step_samples: float | None = None  # on all ranks
        self._profile: Profile | None = None
        self._slow_start: SlowStart | None = None  # until it has been looked for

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
            return ((reads and self._reader) or self._executor).call(run, self.deadline)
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
        readable = any(not seen.window.settings.num_workers for seen in self.measurements)
        source = Settings() if readable and not self._reader else Settings.of(1, 1, True)
        sample = Window(source, batches, stepped=False, fork=True)
        ceilings = self.call(lambda rank: rank.time_ceiling(case, seconds * (not timed), sample))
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
        """The shortest run, with no step, to learn the sizes and the pace."""
        return self.run(settings, 0.0, stepped=False, bursts=1)

    def warm_up_in_process(self) -> None:
        """Reads some batches without workers, since a job's own first ones are no part of its
        rate. Call it after the pilot."""
        pace_s = self._windows.pace_s(Settings(), self.resources, self.profile(), stepped=False)
        batches = min(_START_BATCHES - 1, int(self._start_s() / 4 / pace_s))
        if batches and pace_s > _QUICK_S and not (self.caches or self._reader):
            self.run(Settings(), 0.0, stepped=False, bursts=batches)

    def observe(self, settings: Settings, seconds: float = 1.0) -> Observation:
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
        """A fresh loader, with a steady part of about `seconds` and at least `bursts` bursts."""
        if lack := self.memory.lacks(settings):
            raise JobFailure(lack, status="skipped")
        if stepped:
            self.time_step(min(seconds, 1.0))
        if settings.num_workers and self._cache_filled:  # or workers would inherit the cache
            self.call(lambda rank: rank.forget_data())
            self._executor.close()
            self._warm = self._cache_filled = False
            return self.run(settings, seconds, stepped=stepped, bursts=bursts, fork=fork)
        case = self.case
        if settings.num_workers and seconds and not self._slow_start:
            self._slow_start = self._find_slow_start(settings)
        if not settings.num_workers and self._reader and case.step.kind == "user" and stepped:
            step_s = self.resources.step_s
            cpu_s = self.resources.step_cpu_s
            stand_in = StepSpec(kind="emulated", seconds=step_s, cpu_seconds=min(cpu_s, step_s))
            case = case.model_copy(update={"step": stand_in})
        window = replace(self._plan(settings, seconds, stepped, bursts), fork=fork)
        traces = self.call(lambda rank: rank.observe(case, window), not settings.num_workers)
        self._forget_used_stream()
        return self._learn(window, case.step, traces)

    def try_speed_up(self, settings: Settings, seconds: float, speed_up: SpeedUp) -> Observation:
        """A run as `run --tune` would make it. Nothing is learnt from it."""
        case = self.case
        length = self.resources.epoch_batches
        window = replace(self._plan(settings, seconds, True, BURSTS), speed_up=speed_up)
        traces = self.call(lambda rank: rank.observe(case, window))
        self._windows.learn(window, window.batches, None, length)
        device_s = self.resources.device_s if case.step.kind != "emulated" else None
        return estimate(traces, self.specs, settings.num_workers, length, device_s)

    def expected_s(self, settings: Settings, seconds: float, bursts: int = BURSTS) -> float:
        """Roughly, how long `run` would take."""
        window = self._plan(settings, seconds, True, bursts)
        profile = self.profile()
        pace_s = self._windows.pace_s(settings, self.resources, profile, stepped=True)
        warm_up = window.slow_batches * settings.persistent_workers
        untimed = settings.num_workers * (warm_up + (not window.whole))
        seconds = (window.batches * (1 + window.rehearse) + untimed) * pace_s + 0.15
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
    def caches(self) -> bool:
        """Whether the dataset keeps what it has read in the memory of the process that read it."""
        return any(spec.facts.caches for spec in self.specs)

    def _plan(self, settings: Settings, seconds: float, stepped: bool, bursts: int) -> Window:
        resources = self.resources
        profile = self.profile()
        slow = 1
        if self._slow_start and settings.num_workers:
            pace_s = self._windows.pace_s(settings, resources, profile, stepped)
            affordable = self._start_s() / (pace_s * settings.num_workers)
            slow = max(1, min(self._slow_start.batches, int(affordable)))
        window = self._windows.plan(settings, seconds, resources, profile, stepped, bursts, slow)
        keeps_cache = settings.persistent_workers or not settings.num_workers
        length = self.resources.epoch_batches
        first = next(iter(self.measurements), None)
        if not (self.caches and stepped and keeps_cache and length and first):
            return window
        # Only a whole epoch shows whether the cache holds it.
        cold_s = length * first.observation.steady_batch_s / max(1, settings.num_workers)
        if self.specs[0].stream or cold_s > min(_REHEARSAL_S, self.time_left() / 2):
            return window
        return Window(settings, length, whole=True, sample_memory_at=length, rehearse=True)

    def _start_s(self) -> float:
        return max(0.0, min(_START_S, _START_SHARE * self.time_left()))

    def _find_slow_start(self, settings: Settings) -> SlowStart:
        """Runs a few new workers until their batches' cost stops falling, or time is short. A
        short window cannot show that: all of its batches may be equally slow."""
        found = SlowStart()
        profile = self.profile()
        case = self.case
        if not profile or profile.making_s < _QUICK_S or self.caches:
            return found
        workers = min(settings.num_workers, 2 if self.resources.cores >= 2 else 1)
        wanted = _START_BATCHES
        seen = 3
        while (batches := min(wanted, int(self._start_s() / profile.making_s))) > seen:
            window = self._windows.plan_new_workers(workers, batches)
            traces = self.call(methodcaller("observe", case, window))
            self._forget_used_stream()
            self._windows.learn(window, window.batches, None, self.resources.epoch_batches)
            if not (found := slow_start_of(traces, workers)).falling:
                break
            wanted = min(2 * batches, _MOST_START_BATCHES)
            seen = batches * 3 // 2
        return found

    def _learn(self, window: Window, step: StepSpec, traces: Sequence[Trace]) -> Measurement:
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
        if self._slow_start and workers and timed_later:
            error = self._slow_start.error_after(window.slow_batches)
            observation = observation.model_copy(update={"unsettled": error or None})
        self.memory.learn(traces)
        self.safety.learn(window.settings, observation, traces)
        if window.stepped and step == self.case.step:
            self._correct_ceiling(observation)
        self._cache_filled = self.caches and window.stepped and not (workers or self._reader)

        first_read = self._windows.learn(window, min(counts), observation.steady_batch_s, length)
        records = [trace.made for trace in traces if trace.made is not None and trace.made.size]
        cores = min((int(made["cores"].min()) for made in records), default=None)
        active = max((len(set(made["worker"])) for made in records), default=None)
        if profile := profile_of(traces, window.settings):
            busy = observation.cpu_s / observation.seconds / len(traces) / self.resources.cores
            profile = replace(profile, core_load=min(1.0, busy))
        measurement = Measurement(
            window,
            step,
            observation,
            profile,
            timeline(traces),
            first_read and not self.caches,
            cores if workers else None,
            active if workers and self.specs[0].stream else None,
        )
        self.measurements.append(measurement)
        profiles = [seen.profile for seen in self.measurements if seen.profile]
        self._profile = pooled(profiles[1:][-16:] or profiles) if profiles else None  # 0 ran cold
        return measurement

    def _correct_ceiling(self, observation: Observation) -> None:
        """An emulated step's length may follow the batch; a real one may have been timed slow."""
        self._step_samples = observation.samples / observation.batches
        steps = observation.epoch_samples / self._step_samples
        if self.case.step.kind == "emulated" and observation.busy_s:
            self._emulates(observation.busy_s / steps)
        elif (batch_s := observation.epoch_s / steps) < self.resources.step_s:
            self.resources = replace(self.resources, step_s=batch_s)

    def _emulates(self, step_s: float) -> None:
        cpu_s = min(self.case.step.cpu_seconds or 0.0, step_s)
        self.resources = replace(self.resources, step_s=step_s, step_cpu_s=cpu_s)

    def _stream_repeats(self) -> str | None:
        case = self.case
        return next(filter(None, self.call(lambda rank: rank.stream_repeats(case), True)), None)

    def _forget_used_stream(self) -> None:
        """A stream that reading uses up is built again for the next run."""
        if self.safety.handles:
            self.call(lambda rank: rank.forget_data())

    def _check_even(self, counts: Sequence[int]) -> None:
        if len(set(counts)) < 2:
            return
        fewest = min(counts)
        most = max(counts)
        self.uneven = (
            f"The ranks have unequal numbers of batches: rank {counts.index(fewest)} has "
            f"{fewest}, and rank {counts.index(most)} has {most} or more. DDP would hang "
            "there: give every rank as many, as DistributedSampler does."
        )
        if self.case.step.kind != "none":
            self._windows.whole_epochs = True  # or a shorter run would pass for a sound one
            raise JobFailure(self.uneven)
