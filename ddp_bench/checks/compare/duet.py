"""Measures what a sample costs each version, with both making it at once on the same core.

The kernel switches between the two every few milliseconds, so a busy neighbour or a slow spell of
the machine hits both alike. That leaves about a tenth of the noise of taking turns. Each round is a
new fork of each version, and is one observation. (The method is duet benchmarking: Bulej et al.,
arXiv 2001.05811.)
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
_ROUND_S = 0.4  # about how much of each version's own time a round takes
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
        self.rounds: list[PairedStretch] = []

    def next_pair(self) -> Pair:
        """Runs a round. Each reading's rate is that of one worker with a core to itself."""
        cores = sorted(os.sched_getaffinity(0))
        stretch = self._next_stretch()
        # One version reads the second half first, so that neither always warms the other's cache.
        swaps = not self._base.spec.stream
        with tempfile.TemporaryDirectory(prefix="ddp-bench-") as meeting:
            timed = replace(
                stretch, core=cores[len(self.rounds) % len(cores)], meeting=Path(meeting)
            )
            base_swaps = bool(len(self.rounds) % 2)
            for_base = replace(timed, second_half_first=swaps and base_swaps)
            for_new = replace(timed, second_half_first=swaps and not base_swaps)
            base, new = at_once(
                lambda: self._base.read_stretch(for_base), lambda: self._new.read_stretch(for_new)
            )
        self.rounds.append(PairedStretch(stretch, base, new))
        if not (base.samples and new.samples):
            raise TooShort
        pair = Pair(base=self._reading(base), new=self._reading(new))
        self._sample_s = 1 / min(pair.base.samples_per_s, pair.new.samples_per_s)
        return pair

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
        return any(r.other_cpu_s > _OTHER_CPU_SHARE * r.cpu_s for r in (first.base, first.new))

    def _reading(self, found: StretchReading) -> Reading:
        """A round's cost as a rate.

        Waiting counts only where it can be told from a wait for the core.
        """
        cost_s = found.cpu_s + (0.0 if self._uses_others() else found.wait_s)
        return Reading(
            samples_per_s=found.samples / cost_s, cpu_s_per_sample=found.cpu_s / found.samples
        )

    def _next_stretch(self) -> Stretch:
        """The next round's batches. A stream's are its first, and others go all along the epoch."""
        specs = self._base.spec, self._new.spec
        unit = max(spec.batch_size or 1 for spec in specs)
        batches = max(2, round(_ROUND_S / self._sample_s / unit))
        if specs[0].stream:
            return Stretch(0, (batches + 1) * unit)  # its first batch is only a warm-up
        lengths = [(spec.epoch_batches or 0) * (spec.batch_size or 1) for spec in specs]
        room = max(0, min(*lengths, _MOST_SKIPPED) // unit - batches)
        first_batch = round(len(self.rounds) * _GOLDEN_RATIO % 1 * room)
        return Stretch(first_batch * unit, batches * unit)


class TooShort(Exception):
    """A version had no batch to time."""
