"""Decides which of the search's proposals are worth a trial in a job that is training.

A trial costs the job some time, so a change is tried only if the job is slowed by its loader, or
has far more workers than it needs. Three degrees recur here. A job is *starved* if it waits for
much of its time, *waiting* if it does so at all, and *slowed* if it waits or its step takes longer
than it should. The file also gives the advice on settings that the tuner may not try.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from ddp_bench.analysis.search.evidence import Result
from ddp_bench.analysis.search.online_reading import JobReading, is_cheaper
from ddp_bench.analysis.search.space import Space, best_guess, predicted_rates
from ddp_bench.analysis.search.tune import Search
from ddp_bench.base.records.settings import Settings

_LOSS = 0.01  # a job that loses a smaller share of its rate is left alone
_STARVED = 0.3  # a job that waits for this share of its time is starved
_QUICK_BATCH_S = 3e-3  # handing over such a batch costs about as much as making it
_HINDERED = 0.05  # a step this much slower than it could be may be the workers' doing
_SPARE_WAITING = 0.5  # a worker that waits uses no core, so plan for half as much waiting again
_GIVE_BACK = 0.75  # workers are given back only if at most this share of them would remain
_PREDICTED_LOSS = 0.97  # fewer workers are tried if they are predicted to keep so much of the rate
_PREDICTED_GAIN = 1.03  # a smaller predicted gain is not worth a trial
_WORTH_ADVISING = 1.1  # nor is a smaller one worth an edit of the script


def seconds_needed(reading: JobReading) -> float:
    """How long to measure before choosing a change. A starved job needs no certainty, and one at
    its best rate has time to meet its rare slow batches."""
    if _is_starved(reading) and not 0 < reading.typical_batch_s < _QUICK_BATCH_S:
        return 0.0
    return 0.6 if _is_slowed(reading) else 2.0


class Round:
    """The trials since the job last changed. It proposes each next one."""

    def __init__(self, space: Space) -> None:
        self._search = Search(space, live=True)
        self._tried: set[Settings] = set()
        self.taken_back = False  # some setting of this round was no better
        self._model_missed = False  # some setting fell short of its prediction
        self._too_few = False  # a cheaper setting was tried, and was slower
        self._promised = 0.0  # halfway to the rate predicted for the setting on trial

    def tell(self, reading: JobReading, best: JobReading) -> None:
        """Takes the result of a trial. `best` is `reading` itself if its setting was kept."""
        kept = reading is best
        self._too_few |= is_cheaper(reading.settings, best.settings)
        self._tried.add(reading.settings)
        self.taken_back |= not kept
        self._model_missed |= not kept or reading.rate < self._promised
        self._search.tell(Result(reading.settings, reading.rate, reading.profile))

    def propose(
        self, best: JobReading, space: Space, may_give_back: bool
    ) -> tuple[Settings, str] | None:
        """The next setting to try against the best so far, and why."""
        now = best.settings
        may_give_back = may_give_back and not self._too_few
        surplus = may_give_back and best.workers_needed <= _GIVE_BACK * now.num_workers
        if not (surplus or _is_slowed(best)):
            return None
        pick = _with_spare_workers(self._pick(best, space, surplus), best, space)
        if pick and pick not in self._tried and space.allows(pick):
            gain = _predicted_gain(best, pick)
            if self._is_worth_trying(best, pick, gain, may_give_back):
                self._promised = best.rate * math.sqrt(gain or 0.0) * (1 - _HINDERED)
                return pick, _reason(best, pick, gain)
        if _is_waiting(best) and not self.taken_back:
            for larger in _larger(best, space):
                if larger not in self._tried and space.allows(larger):
                    return larger, _reason(best, larger, None)
        return None

    def _pick(self, best: JobReading, space: Space, surplus: bool) -> Settings | None:
        """Chooses the setting that looks best. `surplus` says that the job has idle workers.

        A starved job, or one with idle workers, goes straight to the model's setting. Its first
        readings are too rough to contradict the model, which would send the search in steps.
        """
        if best.profile and (surplus or _is_starved(best)) and not self._model_missed:
            guess = best_guess(space, best.profile.with_handoff(), best.resources)
            if guess and is_cheaper(guess, best.settings) == surplus and guess != best.settings:
                return guess
        proposal = self._search.ask(best.resources)
        return proposal.settings if proposal else self._search.outcome(best.resources).settings

    def _is_worth_trying(
        self, best: JobReading, pick: Settings, gain: float | None, may_give_back: bool
    ) -> bool:
        """A costlier setting is tried if the job waits; a cheaper one, if it saves or gains
        enough."""
        now = best.settings
        if not is_cheaper(pick, now):
            return _is_waiting(best)
        least_gain = 1.0 if _is_starved(best) else _PREDICTED_LOSS
        harmless = self._model_missed or (gain or 1.0) >= least_gain
        fewer = may_give_back and pick.num_workers <= _GIVE_BACK * now.num_workers
        return harmless and (fewer or (gain or 1.0) >= _PREDICTED_GAIN)


def advice(
    best: JobReading, tried_space: Space, fits: Callable[[Settings], bool]
) -> tuple[Settings, float] | None:
    """A setting outside `tried_space` that `fits` and is predicted to be faster, and its gain."""
    if best.profile is None or not _is_slowed(best):
        return None
    options = [Settings.of(0, pin=best.settings.pin_memory)]
    fixed = {name: best.settings[name] for name in ("pin_memory", "persistent_workers")}
    space = Space(tried_space.cores, fixed, allows=fits)
    guess = best_guess(space, best.profile.with_handoff(), best.resources)
    if guess and ("num_workers" in tried_space.fixed or not tried_space.allows(guess)):
        options.append(guess)
    gains = {option: _predicted_gain(best, option) or 0.0 for option in options}
    pick = max(gains, key=gains.__getitem__)
    return (pick, gains[pick]) if gains[pick] > _WORTH_ADVISING else None


def persistence_gain(best: JobReading, epoch_batches: int | None) -> float | None:
    """What keeping the workers between epochs is predicted to give, if that is worth advising."""
    now = best.settings
    if now.persistent_workers or not (now.num_workers and epoch_batches):
        return None
    whole = replace(best, resources=replace(best.resources, epoch_batches=epoch_batches))
    gain = _predicted_gain(whole, now.model_copy(update={"persistent_workers": True}))
    return gain if gain and gain > _WORTH_ADVISING else None


def _is_starved(reading: JobReading) -> bool:
    return min(reading.wait, reading.headroom) > _STARVED


def _is_waiting(reading: JobReading) -> bool:
    return min(reading.wait, reading.headroom) > _LOSS


def _is_slowed(reading: JobReading) -> bool:
    return _is_waiting(reading) or reading.rate * reading.resources.step_s < 1 - _HINDERED


def _with_spare_workers(pick: Settings | None, best: JobReading, space: Space) -> Settings | None:
    """Adds spare workers to the model's pick, where they mostly wait and so cost no cores.

    The pick is the fewest workers that keep up, and one too few costs far more than one too many. A
    pick that thins out workers which are all busy is meant to relieve their storage, and stays.
    """
    if not (pick and pick.num_workers and best.profile):
        return pick
    if pick.num_workers < best.settings.num_workers <= best.workers_needed:
        return pick
    rate = predicted_rates(best.profile.with_handoff(), best.resources, [pick])[pick]
    busy = rate * best.profile.making_s
    wanted = busy * (1 + _SPARE_WAITING * (1 - best.cpu_share))
    counts = [count for count in space.workers() if count >= max(wanted, pick.num_workers)]
    padded = pick.model_copy(update={"num_workers": min(counts, default=pick.num_workers)})
    return padded if best.cpu_share < 0.5 and space.allows(padded) else pick


def _larger(best: JobReading, space: Space) -> list[Settings]:
    """Lists larger settings to try for a wait that the model does not explain.

    More workers come first if the present ones are busy, and a deeper queue if batches are uneven.
    """
    now = best.settings
    depth = now.prefetch_factor or 2
    wanted = now.num_workers * max(1.2, 1 / max(0.5, 1 - best.wait))
    counts = [count for count in space.workers() if count >= wanted] or space.workers()[-1:]
    wider = space.at(counts[:1], [depth])
    deeper = space.at([now.num_workers], [2 * depth]) if depth < 32 else []
    uneven = best.stall_s > 0.1 / best.rate or best.resources.fetch_batches > 1
    spare = best.workers_needed < now.num_workers
    fills_the_cores = now.num_workers * best.cpu_share > 0.9 * space.cores
    if fills_the_cores or 2 * best.workers_needed <= now.num_workers:
        wider = []
    if not spare:
        options = wider
    elif uneven:
        options = deeper + wider
    else:
        options = wider + deeper
    return [each for each in options if each.queued_batches > now.queued_batches]


def _predicted_gain(best: JobReading, pick: Settings) -> float | None:
    """The model's rate at `pick` over its rate at the present setting. None without a profile."""
    if best.profile is None:
        return None
    rates = predicted_rates(best.profile.with_handoff(), best.resources, [best.settings, pick])
    return rates[pick] / rates[best.settings]


def _reason(best: JobReading, pick: Settings, gain: float | None) -> str:
    """Why the change is tried, in words for the job's log."""
    now = best.settings
    if is_cheaper(pick, now):
        return (
            "fewer workers or a shorter queue may do as well"
            if _is_waiting(best)
            else "the job needs fewer workers"
        )
    cause = f"the job waits for data {best.wait:.0%} of the time"
    return f"{cause}; predicted {gain:.1f}x" if gain and gain >= 1.05 else cause
