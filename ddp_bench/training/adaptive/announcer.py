"""Tells of each change: in rank 0's log, in the loader's report, and to `run`."""

import time

from ddp_bench.schema.settings import Settings
from ddp_bench.training.adaptive.report import AppliedChange, TuningReport, log_line
from ddp_bench.training.monitor import LoaderMonitor


class Announcer:
    def __init__(self, name: str, report: TuningReport, monitor: LoaderMonitor) -> None:
        self.name, self.report, self._monitor = name, report, monitor
        self._began = time.monotonic()

    def running(self, settings: Settings, reason: str) -> None:
        """It says nothing unless they differ from the last."""
        if settings is not self.report.settings and settings != self.report.settings:
            at_s, batch = time.monotonic() - self._began, self._monitor.log.batches
            self.report.settings = settings
            self.report.changes.append(AppliedChange(at_s, batch, settings, reason))
            self._monitor.settings_changed(settings, reason)
            log_line(self.name, f"now {settings} ({reason})")

    def note(self, text: str) -> None:
        if text not in self.report.notes:
            self.report.notes.append(text)
            log_line(self.name, text)
            self.recommend(self.report.recommended)

    def recommend(self, settings: Settings) -> None:
        self.report.recommended = settings
        self._monitor.recommend(settings, " ".join(self.report.notes) or None)
