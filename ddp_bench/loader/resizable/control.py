"""What a tuner shares with a loader's iterators: the settings, and the fallback if they fail."""

import logging
from collections.abc import Callable

from ddp_bench.base.records.settings import Settings
from ddp_bench.loader.hooks.costs import BatchCosts
from ddp_bench.loader.safety.worker_watch import WorkerReport

_log = logging.getLogger(__name__)
_REMEMBERED_SETTINGS = 16  # the earlier settings that are kept to fall back on


class LoaderControl:
    """The handle by which a tuner changes a loader's workers.

    The tuner assigns to `settings`, and each iterator follows at its next batch, as far as
    `allowed` says. The control outlives a loader that the script builds again, so it holds nothing
    of the loader's. Only the thread that reads the loader uses it.
    """

    def __init__(self, script_settings: Settings, costs: BatchCosts) -> None:
        self.script_settings = script_settings
        self.costs = costs

        # The tuner writes these.
        self.settings = script_settings
        self.before_batch: Callable[[], None] = lambda: None
        self.on_failure: Callable[[Settings, str], None] = lambda failed, problem: None

        # The iterators write these.
        self.running = script_settings
        self.workers_are_starting = False  # so the job's rate says nothing of `running` yet
        self.why_workers_fixed: str | None = None  # a sentence
        self.dataset_was_watched = False  # a worker has compared it before and after a batch
        self.may_draw_ahead = False  # the sampler may be read beyond the script's own queue
        self.last_epoch_s: float | None = None
        self.worker_start_cpu_s = 0.0
        self.worker_peak_bytes = 0
        self.batch_tensors = 1  # each holds a file descriptor while it is in the queue
        self._earlier: list[Settings] = []

    @property
    def may_resize(self) -> bool:
        """Whether the workers have shown that a batch does not depend on which of them makes it."""
        return self.dataset_was_watched and not self.why_workers_fixed

    def allowed(self) -> Settings:
        """The settings that an iterator should run now."""
        return self.settings if self.may_resize else self.script_settings

    def now_running(self, settings: Settings) -> None:
        """Notes the settings that an iterator has put into effect."""
        if settings != self.running:
            self._earlier = [*self._earlier[-_REMEMBERED_SETTINGS:], self.running]
        self.running = settings

    def learn(self, report: WorkerReport) -> None:
        """Takes in what a worker has seen of the dataset and of its own memory."""
        self.worker_peak_bytes = max(self.worker_peak_bytes, report.peak_bytes)
        self.dataset_was_watched = True
        if report.why_workers_fixed and not self.why_workers_fixed:
            self.why_workers_fixed = report.why_workers_fixed
            self.fail(report.why_workers_fixed)

    def fail(self, problem: str) -> None:
        """Goes back to the last setting that asked less of the machine, or else the script's."""
        failed = self.settings
        self._earlier = [each for each in (*self._earlier, self.running) if asks_less(each, failed)]
        has_fallback = self._earlier and self.may_resize
        self.settings = self._earlier[-1] if has_fallback else self.script_settings
        _log.debug("going from %s to %s: %s", failed, self.settings, problem)
        if self.settings != failed:
            self.on_failure(failed, problem)


def asks_less(one: Settings, other: Settings) -> bool:
    """Whether `one` has fewer workers or a shorter queue than `other`, and more of neither."""
    return one.fits_within(other) and not other.fits_within(one)
