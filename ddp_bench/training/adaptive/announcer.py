"""Tells of each change: in rank 0's log, in the loader's report, and to `run`."""

import time

from ddp_bench.schema.settings import Settings
from ddp_bench.training.adaptive.report import AppliedChange, TuningReport, log_line
from ddp_bench.training.monitor import LoaderMonitor


class Announcer:
    """`kept` means that workers stay between epochs, which is shown as `persistent_workers`."""

    def __init__(self, name: str, report: TuningReport, monitor: LoaderMonitor) -> None:
        self.name, self.report, self._monitor = name, report, monitor
        self._began, self._running, self._kept = time.monotonic(), report.given, False
        self._recommended = report.given

    def running(self, settings: Settings, kept: bool, reason: str) -> None:
        """It says nothing unless they differ from the last."""
        if (settings is self._running or settings == self._running) and kept == self._kept:
            return
        if settings == self._running and kept:
            reason = "workers are kept between epochs for as long as the dataset is unchanged"
        elif settings == self._running:
            reason = "the script changed the dataset, so each epoch has new workers again"
        self._running, self._kept = settings, kept
        if (shown := self._shown(settings)) != self.report.settings:
            at_s, batch = time.monotonic() - self._began, self._monitor.log.batches
            self.report.settings = shown
            self.report.changes.append(AppliedChange(at_s, batch, shown, reason))
            self._monitor.settings_changed(shown, reason)
            log_line(self.name, f"now {shown} ({reason})")
            self.recommend(self._recommended)

    def note(self, text: str) -> None:
        if text not in self.report.notes:
            self.report.notes.append(text)
            log_line(self.name, text)
            self.recommend(self._recommended)

    def recommend(self, settings: Settings) -> None:
        self._recommended, self.report.recommended = settings, self._shown(settings)
        self._monitor.recommend(self.report.recommended, " ".join(self.report.notes) or None)

    def _shown(self, settings: Settings) -> Settings:
        persists = self._kept and settings.num_workers
        return settings.model_copy(update={"persistent_workers": True}) if persists else settings
