"""One case on a job's ranks: sizes each run of its loader, and learns from what comes back."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

from ddp_bench.engine import tasks
from ddp_bench.engine.data_safety import DataSafety
from ddp_bench.engine.memory_budget import MemoryBudget
from ddp_bench.errors import JobFailure
from ddp_bench.executors.executor import Executor
from ddp_bench.measure.estimate import estimate, timeline
from ddp_bench.measure.profile import profile_of
from ddp_bench.model.simulate import batch_seconds
from ddp_bench.schema.case import Case
from ddp_bench.schema.loader_spec import LoaderSpec
from ddp_bench.schema.profile import Profile, Resources, pooled
from ddp_bench.schema.settings import Settings
from ddp_bench.schema.trace import Trace, Window
from ddp_bench.schema.trial import Observation, RankTimeline
from ddp_bench.telemetry.sharing import cores_per_rank

if TYPE_CHECKING:
    from ddp_bench.measure.rank import Rank

T = TypeVar("T")

BURSTS = 3  # the fewest in a run: one to start, and two under way
_MOST_BATCHES = 20_000
_NEARLY_WHOLE = 1.5  # an epoch up to this many times the window is run whole


@dataclass(frozen=True)
class Reading:
    """All that one run told."""

    settings: Settings
    observation: Observation
    profile: Profile | None
    timeline: tuple[RankTimeline, ...]
    first_read: bool  # some of its samples had not been read before
    worker_cores: int | None  # the fewest that a worker was allowed


class TrialRunner:
    def __init__(
        self,
        job: Executor,
        case: Case,
        make: Callable[[], Any] | None = None,
        *,
        deadline: float | None = None,
        max_memory: int | None = None,
        reader: Executor | None = None,  # takes the tasks that read the dataset without workers
    ) -> None:
        self._reader = reader or job
        self.case, self.deadline = case, deadline
        self._job, self._make, self._max_memory = job, make, max_memory
        self.specs: list[LoaderSpec] = []
        self.readings: list[Reading] = []
        self.ceiling: float | None = None  # samples/s, with one batch replayed through the step
        self._paces: dict[tuple[Settings, bool], float] = {}
        self._position = self._read = 0  # batches drawn from the sampler; distinct ones read
        self._warm = case.step.kind == "none"

    def call(self, task: Callable[..., T], *arguments: Any, reads: bool = False) -> list[T]:
        """Runs `task(rank, case, *arguments)` on every rank."""
        case, make = self.case, self._make

        def run(rank: Rank) -> T:
            rank.feed(case, make)
            return task(rank, case, *arguments)

        try:
            return (self._reader if reads else self._job).call(run, self.deadline)
        except JobFailure:
            self._warm = case.step.kind == "none"  # the next call meets new ranks
            raise

    def prepare(self) -> LoaderSpec:
        self.specs = self.call(tasks.describe)
        lengths = [one.epoch_batches for one in self.specs if one.epoch_batches is not None]
        if not self.specs[0].stream and self.case.variant.sampler != "exact":
            self._refuse_uneven(lengths)
        cores, sharing = cores_per_rank([one.place for one in self.specs])
        step, size = self.case.step, self.specs[0].batch_size or self.case.batch_size
        step_s = step.emulated_s(size) if step.kind == "emulated" else 0.0  # until it is timed
        self.resources = Resources(cores, sharing, min(lengths, default=None), step_s)
        self.memory = MemoryBudget(self.specs, self._max_memory)
        self.safety = DataSafety(
            self.specs, lambda: next(filter(None, self.call(tasks.repeats)), None)
        )
        return self.specs[0]

    def time_step(self, seconds: float) -> None:
        """Finds the ceiling, and warms the step up."""
        if self.case.step.kind == "none":
            return
        self._warm = True
        traces = self.call(tasks.replay, seconds, bool(self.safety.handles), reads=True)
        steps = len(traces[0].arrived_s)
        step_s = max(trace.ended_s for trace in traces) / steps
        step_cpu_s = sum(trace.step_cpu_s for trace in traces) / len(traces) / steps
        self.resources = replace(self.resources, step_s=step_s, step_cpu_s=step_cpu_s)
        self.ceiling = sum(trace.samples for trace in traces) / steps / step_s

    def pilot(self, settings: Settings) -> Reading:
        """One burst with no step, to learn the sizes and the pace."""
        return self.run(settings, 0.0, stepped=False, bursts=1)

    def observe(self, settings: Settings, seconds: float = 1.0) -> Observation:
        if not self.readings:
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
    ) -> Reading:
        """About `seconds` of a fresh loader, and at least `bursts` bursts."""
        if lack := self.memory.lacks(settings):
            raise JobFailure(lack, status="skipped")
        if (
            stepped
            and not self._warm
            and any(not one.settings.num_workers for one in self.readings)
        ):
            self.time_step(0.0 if self.ceiling is None else 0.1)
        plan = replace(self._plan(settings, seconds, stepped, bursts), fork=fork)
        used_up = bool(self.safety.handles)
        traces = self.call(tasks.observe, plan, used_up, reads=not settings.num_workers)
        return self._learn(plan, traces)

    def expected_s(self, settings: Settings, seconds: float, bursts: int = BURSTS) -> float:
        """How long `run` should take."""
        plan = self._plan(settings, seconds, True, bursts)
        warming = settings.num_workers * settings.persistent_workers
        profile = self.profile()
        start_s = settings.num_workers * (profile.fork_s + profile.stop_s) if profile else 0.0
        start_s += profile.boot_cpu_s + profile.boot_wait_s if profile else 0.0
        return (plan.batches + warming) * self._pace_s(settings, True) + start_s + 0.15

    def profile(self) -> Profile | None:
        profiles = [one.profile for one in self.readings if one.profile]
        return pooled(profiles[1:] or profiles) if profiles else None  # the pilot ran cold

    def time_left(self) -> float:
        return math.inf if self.deadline is None else self.deadline - time.monotonic()

    def _pace_s(self, settings: Settings, stepped: bool) -> float:
        if known := self._paces.get((settings, stepped)):
            return known
        step_s = self.resources.step_s * stepped
        if profile := self.profile():
            profile = profile.with_handoff() if settings.num_workers else profile
            resources = replace(self.resources, epoch_batches=None, step_s=step_s)
            return max(1e-6, float(batch_seconds(profile, resources, [settings])[0]))
        return max(step_s, min(self._paces.values(), default=1.0))

    def _plan(self, settings: Settings, seconds: float, stepped: bool, bursts: int) -> Window:
        burst, length = max(1, settings.num_workers), self.resources.epoch_batches
        wanted = min(_MOST_BATCHES, seconds / self._pace_s(settings, stepped)) if seconds else 0
        unit = math.lcm(burst, self.case.variant.accumulation or 1) if stepped else burst
        batches = unit * max(math.ceil(bursts * burst / unit), round(wanted / unit))
        if length is None or length > (_NEARLY_WHOLE if seconds else 1) * batches:
            return Window(
                settings, batches, self._position, stepped=stepped, sample_memory_at=batches - 1
            )
        # Each worker of a stream ends on a short batch, and we want to see that it does end.
        batches = length + burst + 1 if self.specs[0].stream else length
        return Window(
            settings, batches, self._position, True, stepped, sample_memory_at=max(0, length - 1)
        )

    def _learn(self, plan: Window, traces: Sequence[Trace]) -> Reading:
        settings, stream = plan.settings, self.specs[0].stream
        counts = [len(trace.arrived_s) for trace in traces]
        self._refuse_uneven(counts)
        whole = max(counts) < plan.batches if stream else plan.whole
        length = self.resources.epoch_batches
        if stream and whole:
            self.resources = replace(self.resources, epoch_batches=min(counts))
        observation = estimate(traces, self.specs, settings.num_workers, whole, length)

        first_read = min(counts) > 1.1 * self._read if stream else self._read < (length or math.inf)
        drawn = settings.num_workers * settings.persistent_workers + min(counts) * (not plan.whole)
        self._position += drawn
        self._read = max(self._read, min(counts)) if stream or whole else self._read + drawn
        self._paces[settings, plan.stepped] = max(1e-6, observation.steady_batch_s)
        self.memory.learn(traces)
        self.safety.learn(settings, observation, traces)
        allowed = [int(t.made["cores"].min()) for t in traces if t.made is not None and t.made.size]
        reading = Reading(
            settings,
            observation,
            profile_of(traces, settings),
            timeline(traces),
            first_read,
            min(allowed, default=None) if settings.num_workers else None,
        )
        self.readings.append(reading)
        return reading

    def _refuse_uneven(self, counts: Sequence[int]) -> None:
        if len(set(counts)) > 1 and self.case.step.kind != "none":
            fewest, most = min(counts), max(counts)
            raise JobFailure(
                f"The ranks have unequal numbers of batches: rank {counts.index(fewest)} has "
                f"{fewest}, and rank {counts.index(most)} has {most} or more. DDP would hang "
                "there: give every rank as many, as DistributedSampler does."
            )
