"""The step timer. Our loop and the user's own feed it in the same way."""

import time
from array import array
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ddp_bench.base.records.trace import Array


class StepTimes(NamedTuple):
    """When each step of a loop got its batch and when it ended.

    The times are seconds from `StepTimer.origin`, with one entry for each finished step.
    """

    arrived_s: Array  # the batch was in hand
    stepped_s: Array  # the step returned, and the loop asked for the next batch


class StepTimer:
    """Notes the times of a training loop's steps.

    Create it just before `iter(loader)`, and call `arrived` and `stepped` around each step.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self.origin = clock()
        self._arrived = array("d")
        self._stepped = array("d")

    def elapsed_s(self) -> float:
        return self._clock() - self.origin

    def arrived(self) -> float:
        """Notes that a batch is in hand, and returns the time."""
        self._arrived.append(now := self._clock() - self.origin)
        return now

    def stepped(self) -> float:
        """Notes that the step has ended, and returns the time."""
        self._stepped.append(now := self._clock() - self.origin)
        return now

    def add(self, readings: list[float]) -> None:
        """Takes clock readings that the caller made, which alternate: a step's end, then an
        arrival.
        """
        self._stepped.extend([reading - self.origin for reading in readings[0::2]])
        self._arrived.extend([reading - self.origin for reading in readings[1::2]])

    def finished_s(self) -> tuple[float, float]:
        """Returns when the latest step ended, and the total time in the steps still held here."""
        stepped = self._stepped[:]
        return stepped[-1] if stepped else 0.0, sum(stepped) - sum(self._arrived[: len(stepped)])

    def take(self) -> StepTimes:
        """Removes the finished steps and returns them, so that a long job's memory stays flat."""
        count = len(self._stepped)
        times = StepTimes(np.array(self._arrived[:count]), np.array(self._stepped[:count]))
        del self._arrived[:count], self._stepped[:count]
        return times


def wait_histogram(waits_s: Array) -> Counter[int]:
    """Counts the waits in bins of a twentieth of a decade, from 1 microsecond."""
    bins = np.rint(20 * np.log10(np.maximum(waits_s * 1e6, 1.0))).astype(int)
    return Counter(bins.ravel().tolist())
