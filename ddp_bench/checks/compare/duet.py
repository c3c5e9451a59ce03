"""Measures what a sample costs each version, with both making it at once on the same core.

The kernel switches between the two every few milliseconds, so a busy neighbour or a slow spell of
the machine hits both alike. (The method is duet benchmarking: Bulej et al., arXiv 2001.05811.)

In each *round*, a new fork of each version reads one stretch of batches. Two forks of one process
can differ in speed by 3% for as long as they live, so many short rounds tell more than a few long
ones. A few rounds are added up to one *pair*, which is one observation for the statistics.
"""

import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from ddp_bench.base.records.comparison import Pair, Reading
from ddp_bench.checks.compare.readings import Stretch, StretchReading
from ddp_bench.checks.compare.version import VersionRunner

T = TypeVar("T")

# Two launches of one program differ by about this share, for all of their rounds alike.
LAUNCH_ERROR = 0.003
_PAIR_S = 0.35  # about how much of each version's own time a pair takes
_MOST_ROUNDS_IN_A_PAIR = 4
_WARM_UP_S = 0.05  # about how long a new fork reads before it is timed
_GOLDEN_RATIO = 0.6180339887  # its multiples spread any number of rounds evenly along the epoch
_MOST_SKIPPED = 200_000  # a round begins no further than so many samples into the epoch
_OTHER_CPU_SHARE = 0.1  # from which a version counts as working in threads or child processes
_BUSY_CORE = 0.6  # the share of the time in which the two keep the core busy, if neither waits


class PairedStretch(NamedTuple):
    """One stretch, and what each version reported of it."""

    stretch: Stretch
    base: StretchReading
    new: StretchReading


def at_once(base: Callable[[], T], new: Callable[[], T]) -> tuple[T, T]:
    """Calls both functions at the same time, and returns their results."""
    with ThreadPoolExecutor(1) as thread:
        of_base = thread.submit(base)
        of_new = new()
        return of_base.result(), of_new


class Duet:
    """Runs rounds of two prepared versions. `sample_s` is a first guess at a sample's cost."""

    def __init__(self, base: VersionRunner, new: VersionRunner, sample_s: float) -> None:
        self._base = base
        self._new = new
        self._sample_s = sample_s
        self._batch_size = max(base.spec.batch_size or 1, new.spec.batch_size or 1)
        self.rounds: list[PairedStretch] = []

    def next_pair(self) -> Pair:
        """Runs a few rounds. Each reading's rate is that of one worker with a core to itself."""
        batches = max(2, round(_PAIR_S / self._sample_s / self._batch_size))
        # A stream is always read from its start, so only a long round sees much of it.
        count = 1 if self._base.spec.stream else min(_MOST_ROUNDS_IN_A_PAIR, batches // 2)
        rounds = [self._run_round(round(batches / count)) for _ in range(count)]
        return Pair(
            base=self._reading([each.base for each in rounds]),
            new=self._reading([each.new for each in rounds]),
        )

    def _run_round(self, batches: int) -> PairedStretch:
        """Has both versions make the same `batches` batches at once."""
        cores = sorted(os.sched_getaffinity(0))
        stretch = self._next_stretch(batches)
        # One version reads the second half first, so that neither always warms the other's cache.
        swaps = not self._base.spec.stream
        with tempfile.TemporaryDirectory(prefix="ddp-bench-") as meeting:
            timed = replace(
                stretch, core=cores[len(self.rounds) % len(cores)], meeting=Path(meeting)
            )
            base_swaps = bool(len(self.rounds) // 2 % 2)  # not in step with the cores
            for_base = replace(timed, second_half_first=swaps and base_swaps)
            for_new = replace(timed, second_half_first=swaps and not base_swaps)
            base, new = at_once(
                lambda: self._base.read_stretch(for_base), lambda: self._new.read_stretch(for_new)
            )
        self.rounds.append(PairedStretch(stretch, base, new))
        if not (base.samples and new.samples):
            raise TooShort
        self._sample_s = max((each.cpu_s + each.wait_s) / each.samples for each in (base, new))
        return self.rounds[-1]

    @property
    def hides_waits(self) -> bool:
        """Whether threads or child processes do part of the work, and leave the core idle at times.

        Their wait for the shared core cannot be told from a wait for storage.
        """
        readings = [reading for each in self.rounds for reading in (each.base, each.new)]
        cpu_s = sum(r.cpu_s for r in readings)
        wall_s = sum(r.wall_s for r in readings) / 2
        return self._uses_others() and cpu_s < _BUSY_CORE * wall_s

    def _uses_others(self) -> bool:
        """Whether either version does real work in other threads or in child processes."""
        first = self.rounds[0]
        # The share is of all the time, since a pipeline that only waits has next to no CPU time.
        return any(
            reading.other_cpu_s > _OTHER_CPU_SHARE * (reading.cpu_s + reading.wait_s)
            for reading in (first.base, first.new)
        )

    def _reading(self, found: list[StretchReading]) -> Reading:
        """One version's cost in some rounds, as a rate.

        Waiting counts only where it can be told from a wait for the core.
        """
        samples = sum(each.samples for each in found)
        cpu_s = sum(each.cpu_s for each in found)
        wait_s = 0.0 if self._uses_others() else sum(each.wait_s for each in found)
        return Reading(samples_per_s=samples / (cpu_s + wait_s), cpu_s_per_sample=cpu_s / samples)

    def _next_stretch(self, batches: int) -> Stretch:
        """The next round's batches. A stream's are its first, and others go all along the epoch."""
        specs = self._base.spec, self._new.spec
        unit = self._batch_size
        if specs[0].stream:
            return Stretch(0, (batches + 1) * unit)  # its first batch is only a warm-up
        lengths = [(spec.epoch_batches or 0) * (spec.batch_size or 1) for spec in specs]
        room = max(0, min(*lengths, _MOST_SKIPPED) // unit - batches)
        first_batch = round(len(self.rounds) * _GOLDEN_RATIO % 1 * room)
        warm_up = max(1, round(_WARM_UP_S / self._sample_s))
        return Stretch(first_batch * unit, batches * unit, warm_up)


class TooShort(Exception):
    """A version had no batch to time."""
