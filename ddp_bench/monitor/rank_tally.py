"""Adds up one rank's periods of a loader at one setting, in memory that does not grow."""

from collections import Counter, deque
from dataclasses import dataclass, field, replace

import numpy as np

from ddp_bench.monitor.pauses import LEAST_PAUSE_S
from ddp_bench.monitor.periods import Period

_RECENT_PERIODS = 120
_RECENT_BATCHES = 600
_BRIEF_BATCHES = 48
_RECENT_EVENTS = 128

Events = deque[tuple[int, float]]  # a batch's number, and seconds


def _events() -> Events:
    return deque(maxlen=_RECENT_EVENTS)


@dataclass
class RankTally:
    batches: int = 0
    samples: int = 0
    wait_s: float = 0.0
    step_s: float = 0.0
    paused_s: float = 0.0
    queued_s: float = 0.0
    cpu_s: float = 0.0  # of the rank and its workers
    first_start_s: float | None = None  # the wait for the loader's very first batch
    later_starts: int = 0
    later_starts_s: float = 0.0
    ended_an_epoch: bool = False
    latest_start: Period | None = None
    recent: deque[Period] = field(default_factory=deque)
    wait_histogram: Counter[int] = field(default_factory=Counter)  # as in an `Observation`
    long_waits: Events = field(default_factory=_events)
    pauses: Events = field(default_factory=_events)
    pause_count: int = 0  # those that are no longer kept included

    def add(self, period: Period) -> None:
        self.batches += period.batches
        self.samples += period.samples
        self.wait_s += period.wait_s
        self.step_s += period.step_s
        self.paused_s += float(period.pauses_s.sum())
        self.queued_s += float(period.queued_s.sum())
        self.cpu_s += period.step_cpu_s + period.receive_cpu_s
        if period.values.num_workers and len(records := period.records):
            self.cpu_s += float((records["cpu_s"] + records["pool_cpu_s"]).mean()) * period.batches
        self.ended_an_epoch |= period.ends_epoch
        if period.start_s is not None:
            self.latest_start = period
            if period.first_batch:
                self.later_starts += 1
                self.later_starts_s += period.start_s
            else:
                self.first_start_s = period.start_s
        self._add_events(period)
        self.recent.append(period)
        batches = sum(kept.batches for kept in self.recent)
        while len(self.recent) > 4 and (
            len(self.recent) > _RECENT_PERIODS or batches > _RECENT_BATCHES
        ):
            batches -= self.recent.popleft().batches

    def brief(self) -> "RankTally":
        """A copy of a few kilobytes, with the same sums and only the latest batches."""
        recent, left = deque[Period](), _BRIEF_BATCHES
        for period in reversed(self.recent):
            if left > 0 and len(recent) < 8:
                recent.appendleft(period.part(max(0, period.batches - left), period.batches))
                left -= period.batches
        start = self.latest_start
        if start and start.began < recent[0].began:
            start = start.part(0, min(start.batches, 8 + 2 * start.values.num_workers))
        return replace(self, recent=recent, latest_start=start)

    @property
    def periods(self) -> list[Period]:
        """The recent ones, with the latest epoch's start even if that is older."""
        older = self.latest_start and self.latest_start.began < self.recent[0].began
        return [self.latest_start, *self.recent] if self.latest_start and older else [*self.recent]

    @property
    def start_s(self) -> float | None:
        return self.later_starts_s / self.later_starts if self.later_starts else self.first_start_s

    def long_run_wait_s(self, workers: int) -> float:
        """The wait, with the one-off start weighed as an epoch's start is in a long job."""
        if self.first_start_s is None or self.batches <= 2 * max(workers, 1):
            return self.wait_s
        rest_s = self.wait_s - self.first_start_s
        if self.later_starts:
            return rest_s + self.later_starts_s / self.later_starts
        length = self.batches if self.ended_an_epoch else self.recent[-1].epoch_batches
        share = min(1.0, self.batches / length) if length else 0.0
        burst = max(workers, 1)  # batches that were made during the start
        making_s = min(self.first_start_s, rest_s * burst / (self.batches - burst))
        return rest_s + making_s + share * (self.first_start_s - making_s)

    def _add_events(self, period: Period) -> None:
        waits_s, first = period.waits_s, period.first_batch
        bins = np.rint(20 * np.log10(np.maximum(waits_s * 1e6, 1.0))).astype(int)
        self.wait_histogram.update(bins.tolist())
        for batch in np.flatnonzero(waits_s > LEAST_PAUSE_S / 2).tolist():
            if first + batch:
                self.long_waits.append((first + batch, float(waits_s[batch])))
        for batch in np.flatnonzero(period.pauses_s).tolist():
            self.pauses.append((first + batch, float(period.pauses_s[batch])))
            self.pause_count += 1
