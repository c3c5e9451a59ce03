"""Makes the runs that show a new worker's slow start, so that later runs can leave it untimed.

A short run cannot show a slow start, since all of its batches may be equally slow. So it is looked
for once, before the first timed run with workers. `measure.slow_start` reads it from the traces.
"""

from collections.abc import Callable
from dataclasses import replace

from ddp_bench.base.records.trace import Trace, Window
from ddp_bench.trials.engine.windows import WindowPlanner
from ddp_bench.trials.measure.slow_start import SlowStart, slow_start_of, without_first_batches

START_BATCHES = 10  # so many of each new worker's batches are read,
_MOST_START_BATCHES = 80  # or up to so many if their cost goes on falling,
_START_S = 30.0  # for at most this long,
_START_SHARE = 0.25  # and at most this share of the time that is left
_FEWEST_START_BATCHES = 4  # fewer show nothing
_MOST_START_WORKERS = 16  # more might overload the storage for all that time


class SlowStartSearch:
    """Looks for one loader's slow start, in a run that is needed anyway or in runs of its own.

    `observe(window)` runs a window on all ranks. `skip(window)` tells the planner of a run that
    gave no measurement. The methods take `making_s`, the time that a worker needs for a batch.
    """

    def __init__(
        self,
        planner: WindowPlanner,
        observe: Callable[[Window], list[Trace]],
        skip: Callable[[Window], None],
        time_left: Callable[[], float],
    ) -> None:
        self._planner = planner
        self._observe = observe
        self._skip = skip
        self._time_left = time_left
        self.found: SlowStart | None = None  # until it has been looked for

    def allowed_s(self) -> float:
        """The time that may be spent on workers' slow starts."""
        return max(0.0, min(_START_S, _START_SHARE * self._time_left()))

    def batches_to_leave_out(self, burst_s: float) -> int:
        """How many of each worker's batches a run leaves untimed, if one each takes `burst_s`."""
        slow_batches = self.found.batches if self.found else 1
        return max(1, min(slow_batches, int(self.allowed_s() / burst_s)))

    def look_during(self, probe: Window, making_s: float) -> tuple[Window, list[Trace]] | None:
        """Makes a run with no step long enough to show the slow start too, which saves a run.

        Returns its window and traces, whose steady part opens after that start. Returns None if
        these workers are unfit for that, or if their batches' cost was still falling.
        """
        workers = probe.settings.num_workers
        is_unfit = probe.settings.persistent_workers or workers > _MOST_START_WORKERS
        if is_unfit or START_BATCHES * making_s > self.allowed_s():
            return None
        batches = max(probe.batches, workers * START_BATCHES)
        window = Window(
            probe.settings, batches, workers, position=probe.position, stepped=False, mixed=True
        )
        traces = self._observe(window)
        found = slow_start_of([without_first_batches(trace, workers) for trace in traces], workers)
        if found.falling:
            self._skip(window)
            return None
        self.found = found
        lead = workers * found.batches
        traces = [replace(trace, lead=lead, slow_batches=found.batches) for trace in traces]
        return replace(window, lead=lead, slow_batches=found.batches), traces

    def look_with(self, workers: int, making_s: float) -> None:
        """Runs new workers for ever longer, until their batches' cost stops falling or time is
        short."""
        found = SlowStart()
        wanted = START_BATCHES
        fewest = _FEWEST_START_BATCHES
        while (batches := min(wanted, int(self.allowed_s() / making_s))) >= fewest:
            window = self._planner.plan_new_workers(workers, batches)
            traces = self._observe(window)
            self._skip(window)
            found = slow_start_of(traces, workers)
            if not found.falling:
                break
            wanted = min(2 * batches, _MOST_START_BATCHES)
            fewest = batches * 3 // 2 + 1  # a run that is not much longer shows nothing new
        self.found = found
