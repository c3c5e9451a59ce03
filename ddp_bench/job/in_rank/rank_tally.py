"""Adds up one rank's periods of a loader at one setting, in memory that does not grow."""

from collections import Counter, deque
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ddp_bench.analysis.estimates.timer import wait_histogram
from ddp_bench.analysis.estimates.tokens import TokenSums
from ddp_bench.base.records.stacks import StackTimes
from ddp_bench.base.records.trace import idle_s, waited_s
from ddp_bench.job.in_rank.pauses import FETCH_ONLY_S, LEAST_PAUSE_S
from ddp_bench.job.in_rank.periods import LateSteps, Period

_RECENT_PERIODS = 120  # the most periods that are kept in full
_RECENT_BATCHES = 600  # and the most batches in them,
_LEAST_PERIODS = 4  # unless that leaves fewer periods than this
_BRIEF_BATCHES = 48  # the batches that are sent in full to another node
_RECENT_EVENTS = 128  # the pauses and long waits that are kept
_LEAST_SKIPPED = 8  # fewer batches without a step are not taken for a resume

Events = deque[tuple[int, float]]  # a batch's number, and seconds


def _events() -> Events:
    return deque(maxlen=_RECENT_EVENTS)


class Skipped(NamedTuple):
    """Batches that the loop took before its first step, as on a resume."""

    batches: int
    samples: int
    wait_s: float


class Made(NamedTuple):
    """Sums over the batches whose making was recorded."""

    batches: float = 0.0
    cpu_s: float = 0.0  # of the thread that made them
    wait_s: float = 0.0
    helped_s: float = 0.0  # the CPU time of other threads and children, while that thread waited


@dataclass
class RankTally:
    """One rank's sums for one loader at one setting, with its latest periods in full."""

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
    longest_wait_s: float = 0.0  # for any batch but the very first
    open_wait_s: float = 0.0  # for a batch that has not come, which only `run` can see
    skipped: Skipped | None = None  # they are in none of the sums
    unstepped: int = 0  # batches of this epoch after which the loop at once took another
    replayed_steps: int = 0  # after an epoch's end, on no new batch. They are in no sum.
    replayed_s: float = 0.0
    worker_stacks: StackTimes = field(default_factory=StackTimes)
    rank_stacks: StackTimes = field(default_factory=StackTimes)
    made: Made = Made()  # noqa: RUF009
    tokens: TokenSums = TokenSums()  # noqa: RUF009

    def add(self, period: Period | LateSteps) -> None:
        """Adds one period to the sums."""
        if isinstance(period, LateSteps):
            self._add_late_steps(period)
            return
        self._add_stacks(period)
        if period.started_s is not None:  # a new epoch
            self.unstepped = 0
        self.unstepped += int((period.steps_s <= FETCH_ONLY_S).sum())
        period = self._without_skipped(replace(period, stacks=None))
        self.batches += period.batches
        self.tokens = self.tokens.plus(TokenSums.of(period.records))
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
        while len(self.recent) > _LEAST_PERIODS and (
            len(self.recent) > _RECENT_PERIODS or batches > _RECENT_BATCHES
        ):
            batches -= self.recent.popleft().batches

    def brief(self) -> "RankTally":
        """A copy of a few kilobytes, with the same sums and only the latest batches."""
        recent = deque[Period]()
        left = _BRIEF_BATCHES
        for period in reversed(self.recent):
            if left > 0 and len(recent) < 8:
                recent.appendleft(period.part(max(0, period.batches - left), period.batches))
                left -= period.batches
        start = self.latest_start
        if start and start.began < recent[0].began:
            start = start.part(0, min(start.batches, 8 + 2 * start.values.num_workers))
        stacks = {
            "worker_stacks": self.worker_stacks.brief(),
            "rank_stacks": self.rank_stacks.brief(),
        }
        return replace(self, recent=recent, latest_start=start, **stacks)  # type: ignore[arg-type]

    @property
    def periods(self) -> list[Period]:
        """The recent periods, with the latest epoch's start even if that is older."""
        if self.latest_start and self.latest_start.began < self.recent[0].began:
            return [self.latest_start, *self.recent]
        return list(self.recent)

    @property
    def start_s(self) -> float | None:
        """The wait for an epoch's first batch: the mean of later epochs, or else the first
        one's."""
        return self.later_starts_s / self.later_starts if self.later_starts else self.first_start_s

    def long_run_wait_s(self, workers: int) -> float:
        """The wait, with the one-off start weighed as an epoch's start is in a long job."""
        if self.first_start_s is None or self.batches <= 2 * max(workers, 1):
            return self.wait_s
        rest_s = self.wait_s - self.first_start_s
        if self.later_starts:
            return rest_s + self.later_starts_s / self.later_starts
        # There has been only one start. The time to make the first batches counts in full, and the
        # rest of the start in proportion to how much of the epoch has been seen.
        length = self.batches if self.ended_an_epoch else self.recent[-1].epoch_batches
        share = min(1.0, self.batches / length) if length else 0.0
        burst = max(workers, 1)  # batches that were made during the start
        making_s = min(self.first_start_s, rest_s * burst / (self.batches - burst))
        return rest_s + making_s + share * (self.first_start_s - making_s)

    def _add_stacks(self, period: Period) -> None:
        """Adds the period's stack samples, and the clocks' sums for its batches."""
        if period.stacks:
            self.worker_stacks.add(period.stacks.workers)
            self.rank_stacks.add(period.stacks.rank)
        # Each worker's first batch in an epoch belongs to the start.
        firsts = 0 if period.started_s is None else max(1, period.values.num_workers)
        rows = period.records[period.records["batch"] >= firsts]
        idle = idle_s(rows)
        waited = waited_s(rows, period.values.num_workers)
        # What its helpers' work explains of a thread's idle time counts as that work's CPU time.
        helped_s = np.minimum(np.maximum(0.0, idle - waited), rows["pool_cpu_s"]).sum()
        more = len(rows), rows["cpu_s"].sum(), waited.sum(), helped_s
        self.made = Made(
            *(sums + float(added) for sums, added in zip(self.made, more, strict=True))
        )

    def _without_skipped(self, period: Period) -> Period:
        """Drops the batches that a resumed job only skipped, and returns the rest of the period.

        They show as many batches with next to no step, before the optimizer's first step. The sums
        so far are then started afresh.
        """
        first = (period.first_update or 0) - period.first_batch
        lead = self.batches + first
        updates_here = 0 <= first < period.batches
        if not updates_here or lead < max(_LEAST_SKIPPED, 2 * period.fetch_batches):
            return period
        steps_s = period.stepped_s - period.arrived_s
        lead_step_s = (self.step_s + float(steps_s[:first].sum())) / lead
        later_s = steps_s[first:]
        if (later_s > FETCH_ONLY_S).sum() < 3 or 10 * lead_step_s > later_s.mean():
            return period
        rest = period.part(first, period.batches)
        samples = self.samples + period.samples
        wait_s = self.wait_s + period.wait_s
        kept = {
            name: vars(self)[name] for name in ("unstepped", "worker_stacks", "rank_stacks", "made")
        }
        skipped = Skipped(lead, samples - rest.samples, wait_s - rest.wait_s)
        vars(self).update(vars(RankTally(skipped=skipped, **kept)))
        return rest

    def _add_late_steps(self, late: LateSteps) -> None:
        """Counts steps that came after the epoch's last batch, unless they are a replay.

        A wrapper's buffer can hold only as many batches as had no step. More steps than that are a
        replay, as by `itertools.cycle`.
        """
        steps_s = np.concatenate([np.empty(0), *(period.steps_s for period in self.recent)])
        computed = steps_s > FETCH_ONLY_S
        usual_s = float(steps_s[computed].sum()) / max(1, computed.sum())
        if late.steps <= 2 or late.seconds < 2.5 * usual_s:  # a wrapper has only read ahead
            return
        if late.seconds > 1.5 * (self.unstepped + 1) * usual_s:
            self.replayed_steps += late.steps
            self.replayed_s += late.seconds
            return
        self.step_s += late.seconds
        if (skipped := self.skipped) and not self.later_starts:  # they had filled that buffer
            self.batches += skipped.batches
            self.samples += skipped.samples
            self.wait_s += skipped.wait_s
            self.skipped = None

    def _add_events(self, period: Period) -> None:
        """Notes the period's long waits and pauses, which are later matched between ranks."""
        waits_s = period.waits_s
        first = period.first_batch
        later_waits_s = waits_s if first else waits_s[1:]  # the very first wait is the start
        self.longest_wait_s = float(later_waits_s.max(initial=self.longest_wait_s))
        self.wait_histogram.update(wait_histogram(waits_s))
        for batch in np.flatnonzero(waits_s > LEAST_PAUSE_S / 2).tolist():
            if first + batch:
                self.long_waits.append((first + batch, float(waits_s[batch])))
        for batch in np.flatnonzero(period.pauses_s).tolist():
            self.pauses.append((first + batch, float(period.pauses_s[batch])))
            self.pause_count += 1
