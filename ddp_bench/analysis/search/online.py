"""Drives the search inside a running job. It knows nothing of processes or clocks.

The job is tuned in rounds. In a round, `Round` proposes settings, and each is kept or taken back by
the job's rate. When it has no more to propose, the search is settled. It then only watches, and
begins a new round if the job's rate, its wait or the cost of its batches moves from what is usual.

A change that had to be taken back makes the search more cautious: the job must then move further
before the next round begins. That caution wears off over a few minutes.
"""

import math
from dataclasses import dataclass, replace

from ddp_bench.analysis.search.online_reading import (
    JobReading,
    is_better,
    is_cheaper,
    is_other_job,
    merged,
)
from ddp_bench.analysis.search.online_round import Round, seconds_needed
from ddp_bench.analysis.search.space import Space
from ddp_bench.base.records.settings import Settings

MOST_CHANGES = 5  # in a round, taking back included
_LONGEST_TRIAL_S = 2.0  # and two readings
_RATE_CHANGE = 0.05  # a change of the rate by this share begins a new round
_WAIT_CHANGE = 0.02  # so does this much more of the time spent waiting
_COST_CHANGE = 0.25  # or a change of a batch's cost by this share
_ANCHOR_READINGS = 8  # so many readings after a round say what is usual
_MOST_CAUTION = 16.0  # the most by which those thresholds are raised after needless rounds
_CAUTION_HALF_LIFE_S = 120.0  # the time in which they fall halfway back
_RETRY_AFTER_FAILURE_S = 300.0


@dataclass(frozen=True)
class Decision:
    """The settings that the running job should change to, and the reason to give in its log."""

    settings: Settings
    reason: str


class OnlineSearch:
    """Searches for better settings while a job trains.

    Show it each `JobReading` of the job, and make the change that it returns.
    """

    def __init__(self) -> None:
        self.settled = False  # between rounds
        self.best: JobReading | None = None  # of the setting that the round has kept
        self._round: Round | None = None
        self._readings: list[JobReading] = []  # at the present setting
        self._changes = 0  # in this round

        # While it is settled.
        self._usual: JobReading | None = None  # the first readings after a round
        self._usual_batch_s = 0.0
        self._unusual = 0  # the latest readings in a row that were not like those
        self._caution = 1.0  # a factor on the changes that begin a round

        # After added workers have failed.
        self._failures = 0
        self._cap: Settings | None = None  # the most that may be asked for
        self._retry_in_s = math.inf  # until the cap is lifted

        # A batch's typical time when workers were last given back, and when that was last undone.
        self._gave_back_at = 0.0
        self._reverted_at = 0.0

    def observe(self, reading: JobReading, space: Space) -> Decision | None:
        """Takes the job's latest reading, and returns the change to make now, if any."""
        self._retry_in_s -= reading.seconds
        if self._retry_in_s < 0:
            self._cap = None
            self._retry_in_s = math.inf
            self._begin_round()
        if self._readings and self._readings[-1].settings != reading.settings:
            self._readings = []
        if self.settled:
            self._watch(reading)
            return None
        if self.best and is_other_job(reading, self.best):
            self._begin_round()
        self._readings.append(reading)
        return self._tune(merged(self._readings), _capped(space, self._cap) if self._cap else space)

    def failed(self, settings: Settings, fallback: Settings) -> None:
        """The job has gone back to `fallback`. Half as many workers are tried, once."""
        self._failures += 1
        half = settings.num_workers // 2 if self._failures == 1 else 0
        smaller = settings.model_copy(update={"num_workers": half})
        self._cap = smaller if half > fallback.num_workers else fallback
        self._retry_in_s = _RETRY_AFTER_FAILURE_S * 2 ** (self._failures - 1)
        self._begin_round()

    def _begin_round(self) -> None:
        self.settled = False
        self.best = None
        self._round = None
        self._readings = []
        self._changes = 0
        self._unusual = 0
        self._usual = None
        self._usual_batch_s = 0.0

    def _tune(self, now: JobReading, space: Space) -> Decision | None:
        """One step of a round: judges the setting on trial, and then proposes the next or settles.

        `now` is all that has been measured at the present setting. None means that it should stay.
        """
        verdict = ""  # why the setting on trial is taken back; empty if it is kept
        if self.best and self.best.settings != now.settings:
            final = now.seconds >= _LONGEST_TRIAL_S and len(self._readings) > 1
            if (better := is_better(now, self.best, final)) is None:
                return None
            if better:
                self._note_kept(now, self.best)
            else:
                verdict = f"{now.settings} ran at {now.rate / self.best.rate:.2f} times the rate"
                self._caution = min(_MOST_CAUTION, 2 * self._caution)
        if not verdict:
            self.best = now
            if now.seconds < seconds_needed(now):
                return None
        assert self.best
        self._round = self._round or Round(space)
        self._round.tell(now, self.best)
        may_give_back = not _similar(self.best.typical_batch_s, self._reverted_at)
        room = self._changes + 2 <= MOST_CHANGES  # for a trial, and for taking it back
        if room and (proposal := self._round.propose(self.best, space, may_give_back)):
            settings, reason = proposal
            return self._change(settings, f"{verdict}; {reason}" if verdict else reason)
        if not (room or self._round.taken_back) and min(now.wait, now.headroom) > _RATE_CHANGE:
            self._begin_round()  # every change so far has helped, and the job still waits
            return None
        self.settled = True
        self._readings = []
        return self._change(self.best.settings, f"taken back: {verdict}") if verdict else None

    def _change(self, settings: Settings, reason: str) -> Decision:
        self._changes = self._changes + 1
        self._readings = []
        return Decision(settings, reason)

    def _note_kept(self, new: JobReading, old: JobReading) -> None:
        """Workers that were given back and then missed are not given back again."""
        if is_cheaper(new.settings, old.settings):
            self._gave_back_at = new.typical_batch_s
        elif _similar(new.typical_batch_s, self._gave_back_at):
            self._reverted_at = new.typical_batch_s

    def _watch(self, reading: JobReading) -> None:
        """Begins a round after two unusual readings in a row, or one that is far off."""
        self._caution = max(1.0, self._caution / 2 ** (reading.seconds / _CAUTION_HALF_LIFE_S))
        anchor = self._usual or self.best
        assert anchor
        noise = 3 * math.hypot(anchor.error, min(reading.error, 3 * anchor.error))
        # How far the job has moved, where 1 is the least that counts as unusual.
        distance = max(
            abs(math.log(reading.rate / anchor.rate)) / max(_RATE_CHANGE * self._caution, noise),
            (reading.wait - anchor.wait) / max(_WAIT_CHANGE * self._caution, anchor.wait / 2),
        )
        self._unusual = self._unusual + 1 if distance > 1 else 0
        self._usual_batch_s = self._usual_batch_s or reading.typical_batch_s
        other_costs = reading.profile and not _similar(reading.typical_batch_s, self._usual_batch_s)
        if self._unusual > 1 or distance > 4 or (other_costs and self._usual_batch_s):
            self._begin_round()
        elif not self._unusual and len(self._readings) < _ANCHOR_READINGS:
            self._readings.append(replace(reading, profile=None))
            self._usual = merged(self._readings) if len(self._readings) > 1 else None


def _capped(space: Space, cap: Settings) -> Space:
    """The space without the settings that ask for more than `cap`."""

    def allows(settings: Settings) -> bool:
        return settings.fits_within(cap) and space.allows(settings)

    return replace(space, allows=allows)


def _similar(batch_s: float, other_s: float) -> bool:
    """Whether two batch times are about the same. An `other_s` of 0 is unknown, and like none."""
    return bool(other_s) and abs(batch_s - other_s) < _COST_CHANGE * max(batch_s, other_s) + 2e-4
