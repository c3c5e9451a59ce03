"""Times each batch in the process that makes it, with the dataset left unwrapped.

A batch starts when its indices are unpickled in a worker, and ends when it has been collated.
"""

import contextlib
import io
import os
import struct
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import default_collate, get_worker_info

from ddp_bench.process.heartbeat import enable_stack_dumps
from ddp_bench.schema.trace import BATCH_RECORD, Array

_ROW = struct.Struct("=2q8d2q")
_QUICK_S = 1e-3  # a row costs about 10 µs, so quicker batches are only sampled
_SAMPLED = 16


class _Clocks:
    """The clocks of the batch that this process is making."""

    def __init__(self) -> None:
        self.pid = 0
        self.batch = self.skip = self.schedstat = self.cores = 0
        self.began: tuple[float, float, float, float] | None = None

    def start(self, batch: int) -> None:
        if self.pid != os.getpid():
            self._adopt()
        self.batch = batch
        self.skip -= 1
        self.began = self.read() if self.skip < 0 or batch < _SAMPLED else None

    def read(self) -> tuple[float, float, float, float]:
        queued_ns = os.pread(self.schedstat, 64, 0).split()[1] if self.schedstat else 0
        return time.monotonic(), time.thread_time(), time.process_time(), int(queued_ns) / 1e9

    def _adopt(self) -> None:
        self.pid, self.skip, self.cores = os.getpid(), 0, len(os.sched_getaffinity(0))
        try:
            self.schedstat = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        except OSError:
            self.schedstat = 0


_CLOCKS = _Clocks()


def start_batch(batch: int, indices: Any) -> Any:
    _CLOCKS.start(batch)
    return indices


class TimedIndices:
    """Wraps a batch's indices. Unpickling it in a worker starts the clocks, and unwraps them."""

    def __init__(self, batch: int, indices: Any) -> None:
        self._arguments = batch, indices

    def __reduce__(self) -> tuple[Any, ...]:
        return start_batch, self._arguments


class Recorder:
    """Wraps the collate function, and appends a `BATCH_RECORD` to a file for each batch."""

    def __init__(self, collate: Callable[[Any], Any], path: Path, full_size: int | None) -> None:
        self._collate, self._path, self._full_size = collate, path, full_size
        self._own_rows = bytearray()  # without workers, a write would hold up the step
        self._file: io.FileIO | None = None  # opened in a worker

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        enable_stack_dumps()  # a spawned worker inherits no signal handler

    def __call__(self, samples: Any) -> Any:
        began = _CLOCKS.began
        short_by = self._full_size - len(samples) if self._full_size else 0
        if began is None and not short_by:
            return self._collate(samples)
        collating = time.thread_time()
        batch = self._collate(samples)
        ended = _CLOCKS.read()
        began = began or ended
        wall_s, cpu_s, process_s, queued_s = (b - a for a, b in zip(began, ended, strict=True))
        if wall_s < _QUICK_S:
            _CLOCKS.skip = _SAMPLED
        worker = get_worker_info()
        shares = worker is not None and self._collate is default_collate
        row = _ROW.pack(
            *(worker.id if worker else 0, _CLOCKS.batch, began[0], ended[0], cpu_s),
            *(max(0.0, process_s - cpu_s), min(cpu_s, ended[1] - collating) * shares, queued_s),
            *(began[2], began[3], short_by, _CLOCKS.cores),
        )
        if worker is None:
            self._own_rows += row
            return batch
        with contextlib.suppress(OSError):  # a lost row must not end a worker
            self._file = self._file or io.FileIO(self._path, "a")
            self._file.write(row)
        return batch

    def clear(self) -> None:
        self._path.write_bytes(b"")
        self._own_rows.clear()

    def rows(self, origin: float) -> Array:
        rows = np.sort(
            np.frombuffer(self._path.read_bytes() + self._own_rows, BATCH_RECORD), order="batch"
        )
        rows["start_s"] -= origin
        rows["end_s"] -= origin
        return rows
