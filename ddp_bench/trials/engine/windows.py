"""Decides how many batches each run of a loader takes, and which samples.

The result is a `Window`. It must be long enough for the loader to reach its mid-epoch pace and hold
it for a while, and as short as that allows.
"""

import math
from dataclasses import replace

from ddp_bench.base.records.profile import Profile, Resources
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trace import Window

BURSTS = 2  # the fewest in a sweep's steady part; a burst is one batch from each worker
_MOST_BATCHES = 20_000  # in a steady part
_NEARLY_WHOLE = 1.5  # an epoch up to this many times the window is run whole
_BUSY_HOST = 0.1  # the host's share of a step, from which workers can slow it


class WindowPlanner:
    """Learns each setting's pace, and how far into the data the runs have read."""

    def __init__(self, stream: bool, accumulation: int = 1) -> None:
        self._stream = stream
        self._accumulation = accumulation
        self._paces: dict[tuple[Settings, bool], float] = {}  # by settings, and whether stepped
        self._position = 0  # the batches that have been drawn from the sampler
        self._read = 0  # the distinct batches that have been read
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

        The steady part opens after each new worker has made `slow_batches`.
        """
        burst = max(1, settings.num_workers)
        length = resources.epoch_batches
        # Both parts are multiples of a unit that holds whole bursts and whole optimizer steps.
        unit = math.lcm(burst, self._accumulation) if stepped else burst
        if stepped and (fetched := resources.fetch_batches) > 1:
            unit = fetched * math.ceil(burst / fetched)
        wanted = min(_MOST_BATCHES, seconds / self.pace_s(settings, resources, profile, stepped))
        slow = 0 if settings.persistent_workers else settings.num_workers * slow_batches
        lead = unit * math.ceil(max(slow, self._lead(settings, resources, stepped)) / unit)
        batches = lead + unit * max(math.ceil(bursts * burst / unit), round(wanted / unit))
        # The queue must stay full to the end of the window, or the step gets the cores to itself.
        reach = max((_NEARLY_WHOLE if seconds else 1) * batches, batches + settings.queued_batches)
        window = Window(settings, batches, lead, False, self._position, stepped)
        window = replace(window, slow_batches=slow_batches)
        # An epoch that is not much longer than the window is run whole.
        if length is None or (length > reach and not self.whole_epochs):
            return window
        # Each worker of a stream ends on a short batch, and we want to see that it does end.
        batches = max(length + burst + 1, lead + 1) if self._stream else length
        lead = min(lead, length - 1)
        whole = not self._stream
        last = max(1, length)
        return replace(window, batches=batches, lead=lead, whole=whole, sample_memory_at=last)

    def plan_new_workers(self, workers: int, batches_each: int) -> Window:
        """A run with no step that shows the batches of new workers, all but their first."""
        settings = Settings.of(workers, persistent=True)
        batches = workers * (batches_each - 1)
        return Window(settings, batches, 0, False, self._position, False, fork=True, mixed=True)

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
            first_read = batches > 1.1 * self._read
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
