"""What a tuner has done, as its script reads it in `loader.tuning_report` and in the log."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ddp_bench.base.records.history import CacheUse
from ddp_bench.base.records.settings import Settings
from ddp_bench.loader.inspection.ranks import rank_and_world_size

if TYPE_CHECKING:  # it needs Linux, and the report does not
    from ddp_bench.job.in_rank.messages import Suggestion
    from ddp_bench.job.in_rank.monitor import LoaderMonitor

_log = logging.getLogger("ddp_bench")


def left_alone_note(reason: str) -> str:
    return f"Its settings stay as they are. {reason}"


def fixed_workers_note(given: Settings, reason: str) -> str:
    return f"num_workers stays at {given.num_workers}. {reason}"


@dataclass(frozen=True)
class AppliedChange:
    """One change of a loader's settings, as it took effect."""

    at_s: float  # since the loader's first epoch began
    batch: int  # the batches that it had given by then, over all epochs
    settings: Settings
    reason: str


@dataclass
class TuningReport:
    """What `adaptive` has done with a loader, and what it advises.

    It is kept up to date as the job runs. Worker counts are for each rank.
    """

    given: Settings  # what the script asked for
    settings: Settings  # in use now
    recommended: Settings  # to write into the script
    gain: float | None = None  # the measured rate of the first tuning's result over that of `given`
    changes: list[AppliedChange] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what was left alone, and why
    decoded_cache: CacheUse | None = None  # of the node

    def __str__(self) -> str:
        lines = [f"Began with {self.given}."]
        lines += [f"{c.at_s:7.1f} s  {c.settings}: {c.reason}" for c in self.changes]
        lines += [*self.notes, *([str(self.decoded_cache)] if self.decoded_cache else ())]
        gain = f" Measured: {self.gain:.2f} times the first rate." if self.gain else ""
        return "\n".join([*lines, f"Write into the script: {self.recommended}.{gain}"])


class ChangeLog:
    """Tells of each change: in rank 0's log, in the loader's report, and to `run`."""

    def __init__(self, name: str, report: TuningReport, monitor: "LoaderMonitor") -> None:
        self.name = name
        self.report = report
        self._monitor = monitor
        self._began = time.monotonic()
        self._notes: list[str] = []  # without the suggestions
        self._recommended: Settings | None = None  # None until the tuner has a view
        self._suggestions: tuple[Suggestion, ...] = ()
        self._suggested: set[str] = set()  # the conditions of those that were logged

    def running(self, settings: Settings, reason: str) -> None:
        """Logs the settings in use, if they have changed."""
        if settings is not self.report.settings and settings != self.report.settings:
            at_s = time.monotonic() - self._began
            batch = self._monitor.log.batches
            self.report.settings = settings
            self.report.changes.append(AppliedChange(at_s, batch, settings, reason))
            self._monitor.settings_changed(settings, reason)
            self._say(f"now {settings} ({reason})")

    def note(self, text: str) -> None:
        """Logs what was left alone, once."""
        if text not in self.report.notes:
            self._notes.append(text)
            self.report.notes.append(text)
            self._say(text)
            self._tell_run()

    def suggest(self, suggestions: Sequence["Suggestion"]) -> None:
        """Logs settings that only the script can choose, once for each kind."""
        for suggestion in suggestions:
            if suggestion.condition not in self._suggested:
                self._suggested.add(suggestion.condition)
                self.report.notes.append(str(suggestion))
                self._say(str(suggestion))

    def recommend(self, settings: Settings, suggestions: tuple["Suggestion", ...]) -> None:
        """Sets the settings to write into the script, in the report and for `run`."""
        self.report.recommended = self._recommended = settings
        self._suggestions = suggestions
        self.suggest(suggestions)
        self._tell_run()

    def _tell_run(self) -> None:
        self._monitor.recommend(self._recommended, " ".join(self._notes) or None, self._suggestions)

    def _say(self, text: str) -> None:
        """Logs on rank 0, as a warning, so that it shows where logging has not been set up."""
        from ddp_bench.loader.hooks.interception import NAMES  # it needs Linux

        if rank_and_world_size()[0] == 0:
            _log.warning("ddp-bench: %s: %s", NAMES.label(self.name), text)
