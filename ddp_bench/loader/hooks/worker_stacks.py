"""Samples a worker's stack under `run`, and passes the results to its rank through a file."""

import os
import pickle
import threading
import time
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from types import FrameType
from typing import Any

from ddp_bench.base.records.stacks import StackTimes
from ddp_bench.base.suppression import suppress
from ddp_bench.base.telemetry.peak_memory import OwnPeak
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
_WELL_SAMPLED_S = 8.0  # so much sampled time, over all of a loader's workers, shows its stages
_LONG_LIVED_S = 8.0  # from this age on, every worker is sampled


@dataclass
class WorkerSampling:
    """The sampling of one loader's workers, which write their samples to the file at `path`.

    It is a `recorder.Setup`: calling it in a worker starts sampling that worker. The rank calls
    `take`, and so later workers learn how much is known already.

    A new worker is sampled most often, which would make short epochs costly for the whole job. So
    once the loader is well sampled, workers other than the first are left out while they are young.
    """

    path: Path
    sampled_s: float = 0.0
    peak_is_known: bool = False

    def __call__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            recorder.listen("stacks", lambda: _WorkerStacks(self))

    def take(self) -> tuple[StackTimes, frozenset[int]]:
        """Empties the file, and returns its sum and the workers' pids.

        What comes meanwhile is lost.
        """
        data = BytesIO(self.path.read_bytes())
        total = StackTimes()
        pids = set()
        self.path.write_bytes(b"")
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                pid, times = pickle.load(data)
                total.add(times)
                pids.add(pid)
        self.sampled_s += sum(total.cpu_s.values()) + sum(total.wait_s.values())
        self.peak_is_known |= total.peak_bytes > 0
        return total, frozenset(pids)


class _WorkerStacks:
    """Samples one worker's stacks while it makes batches. It is a `recorder.BatchListener`."""

    def __init__(self, sampling: WorkerSampling) -> None:
        self._path = sampling.path
        self._peak = OwnPeak(sampling.peak_is_known)
        self._worker = recorder.worker_id()
        self._indices: Any = None
        self._born = time.monotonic()
        self._send_at = self._born
        self._read_memory_at = self._born + _FIRST_MEMORY_READ_S
        is_left_out = bool(self._worker) and sampling.sampled_s > _WELL_SAMPLED_S
        self._sampler = StackSampler(self._worker, self._on_stuck, begins_idle=is_left_out)
        self._sampler.is_first = True
        if not is_left_out:
            self._sampler.start()

    def began(self, indices: Any) -> None:
        self._indices = indices
        self._sampler.since = time.monotonic()

    def ended(self, batch: Any) -> None:
        """Counts the batch, and appends the samples to the file when that is due."""
        sampler = self._sampler
        now = time.monotonic()
        if not sampler.running:
            if now > self._born + _LONG_LIVED_S:
                sampler.start()
        elif not sampler.is_first:  # the first batch's time counts as the worker's start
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
                times.peak_bytes = self._peak.read()
            # Pickling raises RuntimeError if the sampler's thread adds a site meanwhile.
            with suppress(OSError, RuntimeError), open(self._path, "ab", buffering=0) as file:
                file.write(pickle.dumps((os.getpid(), times)))

    def _on_stuck(self, since: float, frame: FrameType) -> None:
        report_stuck(self._worker, self._indices, since, frame)
