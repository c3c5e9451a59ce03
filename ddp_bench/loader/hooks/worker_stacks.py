"""Samples a worker's stack under `run`, and passes the results to its rank through a file."""

import os
import pickle
import threading
import time
from io import BytesIO
from pathlib import Path
from types import FrameType
from typing import Any

from ddp_bench.base.records.stacks import StackTimes
from ddp_bench.base.suppression import suppress
from ddp_bench.base.telemetry.peak_memory import peak_private_bytes
from ddp_bench.loader.hooks import recorder
from ddp_bench.loader.hooks.stack_sampler import StackSampler
from ddp_bench.loader.hooks.stuck import report_stuck

# A worker may not live long, so it sends its samples often at first. The pause between two sends
# is a share of its age, within these limits. It sends only as a batch ends.
_SEND_SHARE = 0.25
_SHORTEST_SEND_PAUSE_S = 0.05
_LONGEST_SEND_PAUSE_S = 2.0
# Reading its own memory takes a worker milliseconds, so those pauses are a multiple of its age.
_FIRST_MEMORY_READ_S = 0.3
_MEMORY_READ_FACTOR = 4


class _WorkerStacks:
    """Samples one worker's stacks while it makes batches. It is a `recorder.BatchListener`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._worker = recorder.worker_id()
        self._indices: Any = None
        self._born = time.monotonic()
        self._send_at = self._born
        self._read_memory_at = self._born + _FIRST_MEMORY_READ_S
        self._sampler = StackSampler(self._worker, self._on_stuck)
        self._sampler.is_first = True
        self._sampler.start()

    def began(self, indices: Any) -> None:
        self._indices = indices
        self._sampler.since = time.monotonic()

    def ended(self, batch: Any) -> None:
        """Counts the batch, and appends the samples to the file when that is due."""
        sampler = self._sampler
        now = time.monotonic()
        if not sampler.is_first:  # the first batch's time counts as the worker's start
            sampler.times.batches += 1
        sampler.since = 0.0
        sampler.is_first = False
        if now > self._send_at:
            age_s = now - self._born
            pause_s = max(_SHORTEST_SEND_PAUSE_S, _SEND_SHARE * age_s)
            self._send_at = now + min(_LONGEST_SEND_PAUSE_S, pause_s)
            times = sampler.times
            sampler.times = StackTimes()
            times.cores = frozenset(os.sched_getaffinity(0))
            if now > self._read_memory_at:
                self._read_memory_at = now + _MEMORY_READ_FACTOR * age_s
                times.peak_bytes = peak_private_bytes(os.getpid()) or 0
            # Pickling raises RuntimeError if the sampler's thread adds a site meanwhile.
            with suppress(OSError, RuntimeError), open(self._path, "ab", buffering=0) as file:
                file.write(pickle.dumps((os.getpid(), times)))

    def _on_stuck(self, since: float, frame: FrameType) -> None:
        report_stuck(self._worker, self._indices, since, frame)


def sample_this_worker(path: Path) -> None:
    """A `recorder.Setup`, which starts sampling this worker into the file at `path`."""
    if threading.current_thread() is threading.main_thread():
        recorder.listen("stacks", lambda: _WorkerStacks(path))


def take_worker_stacks(path: Path) -> tuple[StackTimes, frozenset[int]]:
    """Empties the file, and returns its sum and the workers' pids. What comes meanwhile is lost."""
    data = BytesIO(path.read_bytes())
    total = StackTimes()
    pids = set()
    path.write_bytes(b"")
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            pid, times = pickle.load(data)
            total.add(times)
            pids.add(pid)
    return total, frozenset(pids)
