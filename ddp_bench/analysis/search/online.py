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

MOST_CHANGES = 5  # the changes of setting in one round, those that undo a trial included
_LONGEST_TRIAL_S = 2.0  # a trial is judged for good after this long, if it has two readings
_RATE_CHANGE = 0.05  # a change of the rate by this share begins a new round
_WAIT_CHANGE = 0.02  # so does this much more of the time spent waiting
_COST_CHANGE = 0.25  # or a change of a batch's cost by this share
_COST_NOISE_S = 2e-4  # a smaller change of a batch's cost is noise
_NOISE_ERRORS = 3  # a change of the rate within so many standard errors is noise
_FAR_OFF = 4  # one reading begins a round if it moved by so many times those thresholds
_STILL_WAITING = 0.05  # a job that loses this share of its rate after a full round gets another
_ANCHOR_READINGS = 8  # so many readings after a round say what is usual
_MOST_CAUTION = 16.0  # the most by which the thresholds are raised after needless rounds
_CAUTION_HALF_LIFE_S = 120.0  # the time in which they fall halfway back
_RETRY_AFTER_FAILURE_S = 300.0  # how long a failure caps the search; it doubles with each one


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
        self.settled = False  # True between rounds
        self.best: JobReading | None = None  # the reading of the setting that the round has kept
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

        # A batch's typical time when the workers were last reduced, and when they were last raised
        # again after that. Both are 0 until it happens.
        self._batch_s_when_reduced = 0.0
        self._batch_s_when_restored = 0.0

    def observe(self, reading: JobReading, space: Space) -> Decision | None:
        """Takes the job's latest reading, and returns the change to make now, if any."""
        self._retry_in_s -= reading.seconds
        is_on_trial = self.best is not None and self.best.settings != reading.settings
        if self._retry_in_s < 0 and (self.settled or not is_on_trial):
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
        """Notes that workers failed at `settings`, and that the job has gone back to `fallback`.

        After the first failure, half as many workers may be tried. After later ones, no more than
        `fallback`. Either cap is lifted after some minutes.
        """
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
        """Judges the setting on trial, if there is one, and then goes on with the round.

        `now` is all that has been measured at the present setting. None means that it should stay.
        """
        if self.best and self.best.settings != now.settings:
            final = now.seconds >= _LONGEST_TRIAL_S and len(self._readings) > 1
            better = is_better(now, self.best, final)
            if better is None:  # it is too early to tell
                return None
            if not better:
                self._caution = min(_MOST_CAUTION, 2 * self._caution)
                rejection = f"{now.settings} ran at {now.rate / self.best.rate:.2f} times the rate"
                return self._propose_or_settle(now, self.best, space, rejection)
            self._note_kept(now, self.best)
        self.best = now
        if now.seconds < seconds_needed(now):
            return None
        return self._propose_or_settle(now, now, space, rejection=None)

    def _propose_or_settle(
        self, now: JobReading, best: JobReading, space: Space, rejection: str | None
    ) -> Decision | None:
        """Returns the next setting to try, or else ends the round on the best one.

        `rejection` says why the present setting is not kept, and is None if it is.
        """
        self._round = self._round or Round(space)
        self._round.tell(now, best)
        may_give_back = not _similar(best.typical_batch_s, self._batch_s_when_restored)
        has_room = self._changes + 2 <= MOST_CHANGES  # for a trial, and for undoing it
        if has_room and (proposal := self._round.propose(best, space, may_give_back)):
            settings, reason = proposal
            return self._change(settings, f"{rejection}; {reason}" if rejection else reason)
        every_change_helped = not has_room and not self._round.taken_back
        if every_change_helped and min(now.wait, now.headroom) > _STILL_WAITING:
            self._begin_round()
            return None
        self.settled = True
        self._readings = []
        return self._change(best.settings, f"taken back: {rejection}") if rejection else None

    def _change(self, settings: Settings, reason: str) -> Decision:
        self._changes += 1
        self._readings = []
        return Decision(settings, reason)

    def _note_kept(self, new: JobReading, old: JobReading) -> None:
        """Remembers when the workers were reduced and then needed again, so as not to swing."""
        if is_cheaper(new.settings, old.settings):
            self._batch_s_when_reduced = new.typical_batch_s
        elif _similar(new.typical_batch_s, self._batch_s_when_reduced):
            self._batch_s_when_restored = new.typical_batch_s

    def _watch(self, reading: JobReading) -> None:
        """Begins a round after two unusual readings in a row, or one that is far off."""
        self._caution = max(1.0, self._caution / 2 ** (reading.seconds / _CAUTION_HALF_LIFE_S))
        anchor = self._usual or self.best
        assert anchor
        error = math.hypot(anchor.error, min(reading.error, _NOISE_ERRORS * anchor.error))
        noise = _NOISE_ERRORS * error
        # How far the job has moved, where 1 is the least that counts as unusual.
        distance = max(
            abs(math.log(reading.rate / anchor.rate)) / max(_RATE_CHANGE * self._caution, noise),
            (reading.wait - anchor.wait) / max(_WAIT_CHANGE * self._caution, anchor.wait / 2),
        )
        self._unusual = self._unusual + 1 if distance > 1 else 0
        self._usual_batch_s = self._usual_batch_s or reading.typical_batch_s
        other_costs = reading.profile and not _similar(reading.typical_batch_s, self._usual_batch_s)
        if self._unusual > 1 or distance > _FAR_OFF or (other_costs and self._usual_batch_s):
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
    allowed_s = _COST_CHANGE * max(batch_s, other_s) + _COST_NOISE_S
    return bool(other_s) and abs(batch_s - other_s) < allowed_s
