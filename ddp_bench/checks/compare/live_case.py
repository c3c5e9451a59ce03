"""Compares two versions that are running: finely by a sample's cost, and coarsely as whole loaders.

1. The `duet` gives the cost of a sample to within about a percent, the places where that
   changed, and the batches.
2. The real loaders take turns. That is far noisier, but it sees the settings, the passing of
   batches from the workers, and memory. Its verdict stands where it disagrees with the duet's.
3. Both read on from an epoch's start, and end that epoch. That sees stalls which are further on in
   a stream, and workers that are slow to stop.
"""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from statistics import median

from ddp_bench.base import units
from ddp_bench.base.records.comparison import CaseComparison, Change
from ddp_bench.checks.compare.duet import LAUNCH_ERROR, Duet, TooShort, at_once
from ddp_bench.checks.compare.paired_test import alternate, run_pairs
from ddp_bench.checks.compare.places import changed_places
from ddp_bench.checks.compare.readings import EpochReading
from ddp_bench.checks.compare.same_data import judge_data
from ddp_bench.checks.compare.verdicts import decided, rejudged
from ddp_bench.checks.compare.version import VersionRunner

_DUET_SHARE = 0.8  # the duet takes at most this share of the budget
_STREAM_SHARE = 0.5  # a stream is read on for at most this share of it
_PAIRS_FOR_PLACES = 12  # naming the place of a change takes more stack samples than finding it
_EPOCH_S = 0.5  # a map-style loader is read for so long before its epoch is ended
# Turns are short, so that both halves of a pair run under the same background load.
_SHORTEST_TURN_S = 0.15
_LONGEST_TURN_S = 0.5
_FEWEST_TURNS = 30  # the budget is divided into at least so many turns
_AGREEMENT = 0.1  # the turns need go no further once their ratio is so near the duet's
_LEAST_SEEN = 0.5  # the duet stands for the whole loader only if it sees this share of its time
_ONE_READ_NOISE = 0.1  # the share by which a single long read may be off
_END_NOISE_S = 0.1  # the time by which ending an epoch may be off


@dataclass
class LiveCase:
    """One comparison of two prepared versions. `run` returns it, and leaves remarks in `notes`.

    Here `fine` is the duet's result and `coarse` that of the turns. The first of a result's
    `changes` is always the rate.
    """

    name: str
    base: VersionRunner
    new: VersionRunner
    launch_base_again: Callable[[], AbstractContextManager[VersionRunner]]
    margin: float
    risk: float
    budget_s: float
    tell: Callable[[str], None]
    notes: list[str] = field(default_factory=list)

    def run(self) -> CaseComparison:
        began = time.monotonic()
        duet = Duet(self.base, self.new, max(self.base.sample_s, self.new.sample_s))
        why_coarse = self._why_no_duet()
        fine = None if why_coarse else self._by_duet(duet, began)
        why_coarse = why_coarse or self._why_cost_is_not_the_rate(duet, fine)
        case = self._with_turns(None if why_coarse else fine, began + self.budget_s)
        if why_coarse:
            self.notes.append(
                f"The rate comes from taking turns, so its interval is wider: {why_coarse}."
            )
        case = self._with_epoch(case)
        self.tell("comparing the batches")
        data, data_note = judge_data(duet.rounds, self.base, self.new, self.launch_base_again)
        stages = None
        if fine:
            of_base = [each.base for each in duet.rounds]
            of_new = [each.new for each in duet.rounds]
            stages = changed_places(of_base, of_new, fine.changes[0].ratio)
        return case.model_copy(update={"data": data, "data_note": data_note, "stages": stages})

    def _why_no_duet(self) -> str | None:
        for spec in (self.base.spec, self.new.spec):
            if spec.asks_for_spawn or spec.facts.fork_problem or spec.facts.handles:
                return "the dataset cannot be read in a fork"
        return None

    def _why_cost_is_not_the_rate(self, duet: Duet, fine: CaseComparison | None) -> str | None:
        """Why the duet's ratio cannot stand for the loaders' rates, or None if it can."""
        base = self.base
        new = self.new
        if fine is None:
            return "an epoch is too short to be read side by side"
        if base.case.step.kind != "none":
            return "with a step, the rate does not follow from a sample's cost"
        if (base.settings, base.case.world_size) != (new.settings, new.case.world_size):
            return "the versions have different settings or numbers of ranks"
        if base.spec.facts.caches or new.spec.facts.caches:
            return "the dataset keeps what it reads, so later epochs cost less than the first"
        if duet.hides_waits:
            return "threads or child processes work and wait, which one core cannot time"
        if 1 / fine.changes[0].base < _LEAST_SEEN * min(base.cpu_s_per_sample, base.sample_s):
            return "most of the loader's time goes into passing batches on, not into making them"
        return None

    def _by_duet(self, duet: Duet, began: float) -> CaseComparison | None:
        """Runs the duet until it is sure, and has stacks enough to name a change's place."""

        def has_enough_stacks(case: CaseComparison) -> bool:
            low, high = case.changes[0].interval or (0.0, math.inf)
            return low < 1 < high or len(case.pairs) >= _PAIRS_FOR_PLACES

        self.tell("making the same batches side by side")
        deadline = began + _DUET_SHARE * self.budget_s
        try:
            return run_pairs(
                self.name,
                duet.next_pair,
                margin=self.margin,
                deadline=deadline,
                risk=self.risk,
                launch_error=LAUNCH_ERROR,
                may_stop=lambda case: case.verdict != "inconclusive" and has_enough_stacks(case),
            )
        except TooShort:
            return None

    def _with_turns(self, fine: CaseComparison | None, deadline: float) -> CaseComparison:
        """Runs the loaders in turns.

        Returns the duet's verdict if they agree, or else their own.
        """

        def agrees(coarse: CaseComparison) -> bool:
            assert fine
            is_near = abs(math.log(coarse.changes[0].ratio / fine.changes[0].ratio)) < _AGREEMENT
            return is_near and not _contradicts(coarse.changes[0], fine.changes[0])

        def may_stop(coarse: CaseComparison) -> bool:
            is_definite = coarse.verdict != "inconclusive"
            if not fine:
                return is_definite
            contradicts = _contradicts(coarse.changes[0], fine.changes[0])
            return agrees(coarse) or (is_definite and contradicts)

        self.tell("running the loaders in turns")
        turn_s = min(max(self.budget_s / _FEWEST_TURNS, _SHORTEST_TURN_S), _LONGEST_TURN_S)
        turn_s = _SHORTEST_TURN_S if fine else turn_s
        coarse = alternate(
            self.name,
            lambda: self.base.read(turn_s),
            lambda: self.new.read(turn_s),
            margin=self.margin,
            deadline=deadline,
            risk=self.risk,
            may_stop=may_stop,
        )
        if not fine:
            return coarse
        whole = coarse.changes[0]
        cost = fine.changes[0]
        if _contradicts(whole, cost):
            self.notes.append(
                f"The cost of making a sample alone changes the rate by {cost.ratio - 1:+.1%}. "
                "The rest of the change is in the sampler, the workers or the passing of batches."
            )
            return coarse
        # Report the whole loader's rate with the duet's ratio, and the turns' memory.
        rate = cost.model_copy(update={"base": whole.base, "new": whole.base * cost.ratio})
        memory = [change for change in coarse.changes if change.metric == "peak_memory_bytes"]
        case = decided(self.name, [rate, *fine.changes[1:], *memory], fine.more_seconds)
        return case.model_copy(update={"pairs": fine.pairs})

    def _with_epoch(self, case: CaseComparison) -> CaseComparison:
        """Reads on through the epoch, and makes the result worse if that or its end is slower."""
        specs = self.base.spec, self.new.spec
        if any(spec.facts.handles or spec.facts.fork_problem for spec in specs):
            self.notes.append("Only the start of the epoch was measured.")
            return case
        self.tell("reading on through the epoch")
        rate = case.changes[0]
        base, new = self._read_epochs()
        if not (base.samples and new.samples):
            return case
        self.notes.append(self._coverage(base, new))
        ratio, cause = self._epoch_ratio(base, new, rate)
        if not cause or self.base.case.step.kind != "none":
            return case
        # One read may have been unlucky, so the slowdown must show a second time.
        again, cause = self._epoch_ratio(*self._read_epochs(), rate)
        if not cause:
            return case
        noise = (1 - max(ratio, again) / rate.ratio) * _ONE_READ_NOISE
        low, high = rate.interval or (rate.ratio, rate.ratio)
        interval = (
            min(ratio, again) * (1 - noise) * low / rate.ratio,
            max(ratio, again) * (1 + noise) * high / rate.ratio,
        )
        worse = rejudged(rate, median([ratio, again]), interval)
        found = decided(self.name, [worse, *case.changes[1:]], None)
        return found.model_copy(update={"reason": cause, "pairs": case.pairs})

    def _read_epochs(self) -> tuple[EpochReading, EpochReading]:
        seconds = _STREAM_SHARE * self.budget_s if self.base.spec.stream else _EPOCH_S
        return at_once(lambda: self.base.read_epoch(seconds), lambda: self.new.read_epoch(seconds))

    def _epoch_ratio(
        self, base: EpochReading, new: EpochReading, rate: Change
    ) -> tuple[float, str | None]:
        """The ratio of the rates over an epoch, and a cause if that is clearly below `rate`'s."""
        ratio = rate.ratio
        cause = None
        spec = self.base.spec
        if spec.stream:
            samples = min(base.samples[-1], new.samples[-1])
            further = base.seconds_for(samples) / new.seconds_for(samples)
            if further < (1 - _ONE_READ_NOISE) * rate.ratio:
                ratio = further
                cause = "the new version is slower further on in the epoch"
        samples = base.samples[-1] if base.is_whole else 0
        samples = samples or (spec.epoch_batches or 0) * (spec.batch_size or 1)
        if samples and new.end_s > 1.5 * base.end_s + _END_NOISE_S:
            epoch_s = samples * self.base.case.world_size / rate.base
            ended = (epoch_s + base.end_s) / (epoch_s / ratio + new.end_s)
            if ended < 0.99 * ratio:
                took = f"{units.duration(new.end_s)}, where it took {units.duration(base.end_s)}"
                ratio = ended
                cause = f"ending an epoch takes {took}"
        return ratio, cause

    def _coverage(self, base: EpochReading, new: EpochReading) -> str:
        """The note on how much of the epoch was seen."""
        spec = self.base.spec
        if not spec.stream:
            return "Batches were taken from all along the epoch, and its start and end were timed."
        if base.is_whole and new.is_whole:
            return "The IterableDataset was read through its whole epoch, and to its end."
        batches = min(len(base.samples), len(new.samples))
        of = f"of its {spec.epoch_batches:,}" if spec.epoch_batches else "of an unknown number"
        return (
            f"Only the IterableDataset's first {batches:,} batches were read, {of}. A stall "
            "further on was not seen: raise --budget to read more."
        )


def _contradicts(whole: Change, cost: Change) -> bool:
    """Whether the whole loader's interval lies apart from that of a sample's cost."""
    if not (whole.interval and cost.interval):
        return False
    return whole.interval[1] < cost.interval[0] or whole.interval[0] > cost.interval[1]
