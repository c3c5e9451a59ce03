"""Decides how many batches each run of a loader takes, and which samples.

The result is a `Window`. It has a *lead*, which is not timed, in which the loader reaches its
mid-epoch pace, and then a *steady part*. Workers deliver in *bursts* of one batch each, so both are
whole numbers of bursts. With 4 workers, 10 ms a batch and 0.5 s to fill, for example, a window has
a lead of 4 batches and a steady part of 48. If the epoch is not much longer, all of it is run.
"""

import math
from dataclasses import replace

from ddp_bench.base.records.profile import Profile, Resources
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trace import Window

BURSTS = 2  # the fewest in a sweep's steady part; a burst is one batch from each worker
_MOST_BATCHES = 20_000  # in a steady part
_NEARLY_WHOLE = 1.5  # an epoch up to this many times the window is run whole
_CLEARLY_FURTHER = 1.1  # a stream's run has met new data if it is so many times the longest yet
_BUSY_HOST = 0.1  # the host's share of a step, from which workers can slow it


class WindowPlanner:
    """Learns each setting's pace, and how far into the data the runs have read."""

    def __init__(self, stream: bool, accumulation: int = 1) -> None:
        self._stream = stream
        self._accumulation = accumulation
        self._paces: dict[tuple[Settings, bool], float] = {}  # by settings, and whether stepped
        # Where in the epoch the next window starts. It may pass the end, and then wraps around.
        self._position = 0
        # How many different batches have been read, in windows or in whole epochs.
        self._read = 0
        self.whole_epochs = False  # run every epoch to its end, however long

    def plan(
        self,
        settings: Settings,
        seconds: float,
        resources: Resources,
        profile: Profile | None,
        stepped: bool = True,
        bursts: int = BURSTS,
        slow_batches: int = 1,
    ) -> Window:
        """Plans a lead-in, and then a steady part of about `seconds` and at least `bursts` bursts.

        With `seconds` 0 it plans the shortest run. The steady part opens after each new worker has
        made `slow_batches`.
        """
        burst = max(1, settings.num_workers)
        unit = self._unit(burst, resources, stepped)
        # Persistent workers make their slow batches in a warm-up before the window.
        slow = 0 if settings.persistent_workers else settings.num_workers * slow_batches
        lead = unit * math.ceil(max(slow, self._lead(settings, resources, stepped)) / unit)
        wanted = min(_MOST_BATCHES, seconds / self.pace_s(settings, resources, profile, stepped))
        steady = unit * max(math.ceil(bursts * burst / unit), round(wanted / unit))
        window = Window(
            settings,
            batches=lead + steady,
            lead=lead,
            position=self._position,
            stepped=stepped,
            slow_batches=slow_batches,
        )

        # The queue must stay full to the end of the window, or the step gets the cores to itself.
        needed = window.batches + settings.queued_batches
        if seconds:
            needed = max(needed, math.floor(_NEARLY_WHOLE * window.batches))
        length = resources.epoch_batches
        if length is None or (length > needed and not self.whole_epochs):
            return window
        return self._to_the_end(window, length)

    def _unit(self, burst: int, resources: Resources, stepped: bool) -> int:
        """The number of batches of which the lead and the steady part are multiples."""
        if not stepped:
            return burst
        if (fetched := resources.fetch_batches) > 1:
            # The loop takes its batches in groups, which then set the rhythm and not the bursts.
            return fetched * math.ceil(burst / fetched)
        return math.lcm(burst, self._accumulation)  # whole bursts, and whole optimizer steps

    def _to_the_end(self, window: Window, length: int) -> Window:
        """Extends a window to the end of an epoch of `length` batches."""
        batches = length
        if self._stream:
            # Its length is only an estimate, and each worker ends on a short batch. So ask for more
            # than it should have. Only the run itself can show whether it was a whole epoch.
            batches = max(length + max(1, window.settings.num_workers), window.lead) + 1
        return replace(
            window,
            batches=batches,
            lead=min(window.lead, length - 1),
            whole=not self._stream,
            sample_memory_at=max(1, length),
        )

    def plan_new_workers(self, workers: int, batches_each: int) -> Window:
        """A run with no step that shows the batches of new workers, all but their first."""
        settings = Settings.of(workers, persistent=True)
        batches = workers * (batches_each - 1)
        return Window(
            settings, batches, position=self._position, stepped=False, fork=True, mixed=True
        )

    def pace_s(
        self, settings: Settings, resources: Resources, profile: Profile | None, stepped: bool
    ) -> float:
        """Estimates the time for each batch: from an earlier run, or else from the profile."""
        if known := self._paces.get((settings, stepped)):
            return known
        step_s = resources.step_s if stepped else 0.0
        host_s = resources.step_cpu_s if stepped else 0.0
        if profile is None:
            return max(step_s, min(self._paces.values(), default=1.0))
        if not settings.num_workers:
            return max(1e-6, profile.making_s + profile.receive_s + step_s)
        profile = profile.with_handoff()
        cores_s = (profile.all_cpu_s + host_s) / resources.cores
        return max(step_s + profile.receive_s, profile.making_s / settings.num_workers, cores_s)

    def learn(
        self, window: Window, batches: int, batch_s: float | None, length: int | None
    ) -> bool:
        """Notes a finished run. Returns whether some of its samples had not been read before."""
        settings = window.settings
        if batch_s is not None:
            self._paces[settings, window.stepped] = max(1e-6, batch_s)
        warm_up = settings.num_workers * window.slow_batches if settings.persistent_workers else 0
        drawn = warm_up + (0 if window.whole else batches + settings.queued_batches)
        self._position += drawn
        if self._stream:  # which is always read from its start
            first_read = batches > _CLEARLY_FURTHER * self._read
            self._read = max(self._read, batches)
            return first_read
        first_read = self._read < (length or math.inf)
        self._read = max(self._read, batches) if window.whole else self._read + drawn
        return first_read

    def _lead(self, settings: Settings, resources: Resources, stepped: bool) -> int:
        """The batches before everything is as busy as in mid-epoch."""
        if not settings.num_workers:
            return 1 if self._stream else 0  # a stream's first batch may wait for a shuffle buffer
        busy_host = stepped and resources.step_cpu_s > _BUSY_HOST * resources.step_s
        # While the queue fills, pinned memory is being allocated, and workers never rest.
        if settings.pin_memory or (busy_host and settings.num_workers + 1 > resources.cores):
            return settings.queued_batches
        return settings.num_workers
