"""Measures how far a worker's memory grows, for a dataset that keeps some of all that it reads.

A trial lasts a second, and a worker that is still growing then has not been shown to fit.
"""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil

from ddp_bench.base.process.isolate import run_isolated
from ddp_bench.base.records.settings import Settings
from ddp_bench.loader.inspection import loaders
from ddp_bench.loader.inspection.as_worker import acting_as_worker

_LOOK_S = 0.3  # the least time between two readings of the memory
_LEVEL = 0.1  # growth has ended once a batch adds less than this share of what the first ones did


class WorkerGrowth(NamedTuple):
    """What one worker added to its memory as it read."""

    added_bytes: int
    has_ended: bool


def measure_growth(
    loader: loaders.Loader, seconds: float, tick: Callable[[], None]
) -> WorkerGrowth:
    """Reads in a fork, as one worker, until its memory stops growing or the time is up."""
    loader = loaders.with_settings(loader, Settings())

    def read() -> WorkerGrowth:
        process = psutil.Process(os.getpid())
        deadline = time.monotonic() + seconds
        with acting_as_worker(loader):
            sizes = [process.memory_info().rss]
            looked_at = time.monotonic()
            first_rate = None
            batches = 0  # since the last reading
            for _ in loader:
                tick()
                batches += 1
                if time.monotonic() < looked_at + _LOOK_S:
                    continue
                sizes.append(process.memory_info().rss)
                rate = (sizes[-1] - sizes[-2]) / batches
                first_rate = rate if first_rate is None else first_rate
                has_ended = rate <= _LEVEL * first_rate
                if has_ended or time.monotonic() > deadline:
                    return WorkerGrowth(max(sizes) - sizes[0], has_ended)
                looked_at = time.monotonic()
                batches = 0
        return WorkerGrowth(max(*sizes, process.memory_info().rss) - sizes[0], True)

    return run_isolated(read, seconds + 60)
