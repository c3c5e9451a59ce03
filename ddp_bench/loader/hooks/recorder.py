"""Times each batch in the process that makes it, with the dataset left unwrapped.

A batch starts when its indices are unpickled in a worker, and ends when it has been collated.
"""

import io
import math
import os
import struct
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from torch.utils.data import default_collate, get_worker_info

from ddp_bench.base.process.heartbeat import enable_stack_dumps
from ddp_bench.base.records.trace import BATCH_RECORD, SAMPLED_ROWS, Array
from ddp_bench.base.signals import raised_by_handler
from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.base.telemetry.scheduler import cpu_s_with_children
from ddp_bench.loader.hooks.tokens import NO_TOKENS, count_tokens

_ROW = struct.Struct(f"=2q8d5q{SAMPLED_ROWS}i")  # the fields of a BATCH_RECORD, in their order
_QUICK_S = 1e-3  # a row costs about 10 µs, so quicker batches are only sampled
_SAMPLED = 16  # one such batch in so many is recorded, and so are a loader's first so many
_STALL_S = 0.01  # a batch that takes so long may be a stall
_AFTER_STALL = 1000  # after one, so many batches in a row are recorded
_MOST_OWN_BYTES = 2**24  # the most rows that the training process holds in memory


Setup = Callable[[], None]  # it is pickled, and called in each worker before its first batch


class BatchListener(Protocol):
    """An object in a worker that is told when each batch begins and when it has been made."""

    def began(self, indices: Any) -> None: ...

    def ended(self, batch: Any) -> None: ...


class _Clocks(threading.local):
    """The clocks of the batch that this thread is making."""

    def __init__(self) -> None:
        self.pid = 0  # the process that opened `schedstat`; a fork must open its own
        self.cores = 0
        self.batch = 0  # the number of the batch
        self.skip = 0  # so many more batches go unrecorded
        self.all_until = 0  # but every batch before this number is recorded
        self.asked_at = 0.0
        self.schedstat: _OpenFile | None = None
        self.began: tuple[float, float, float, float] | None = None  # None if it is not recorded

    def start(self, batch: int) -> None:
        if self.pid != os.getpid():
            self._adopt()
        self.batch = batch
        self.skip -= 1
        self.asked_at = time.monotonic()
        self.began = None
        if self.skip < 0 or batch < max(_SAMPLED, self.all_until):
            self.began = self.read()

    def read(self) -> tuple[float, float, float, float]:
        """Returns the time, this thread's CPU time, the process's, and the wait for a core."""
        queued_ns = 0
        if self.schedstat:
            try:
                queued_ns = int(os.pread(self.schedstat.fileno(), 64, 0).split()[1])
            except (OSError, ValueError, IndexError) as error:  # the script closed our descriptor
                if raised_by_handler(error):
                    raise
        return time.monotonic(), time.thread_time(), cpu_s_with_children(), queued_ns / 1e9

    def _adopt(self) -> None:
        """Sets the clocks up for this process."""
        self.pid = os.getpid()
        self.skip = 0
        self.cores = len(os.sched_getaffinity(0))
        self.schedstat = None
        with suppress_in_script(OSError):
            self.schedstat = _OpenFile("/proc/thread-self/schedstat")


class _OpenFile(io.FileIO):
    """A file that closes when it is dropped, without a ResourceWarning."""

    def __del__(self) -> None:
        self.close()


_CLOCKS = _Clocks()
_our_worker: int | None = None
_LISTENERS: dict[str, BatchListener] = {}
os.register_at_fork(after_in_child=_LISTENERS.clear)


def listen(name: str, make: Callable[[], BatchListener]) -> None:
    """For a `Setup`: has this worker tell a listener of its batches, unless it does so already."""
    if name not in _LISTENERS:
        _LISTENERS[name] = make()


def become_worker(worker_id: int) -> None:
    """Tells this module the id of a resizable iterator's worker.

    There, reading the id from `get_worker_info()` would count as the dataset's asking for it.
    """
    global _our_worker
    _our_worker = worker_id


def worker_id() -> int | None:
    """The id of the worker that this process is, or None in the training process."""
    if _our_worker is None and (info := get_worker_info()):
        return info.id
    return _our_worker


def start_batch(batch: int, indices: Any, setups: Sequence[Setup] = ()) -> Any:
    """Runs the setups, tells the listeners, starts the clocks, and returns the indices."""
    for setup in setups:
        with suppress_in_script(Exception):  # the worker does without it
            setup()
    for listener in _LISTENERS.values():
        listener.began(indices)
    _CLOCKS.start(batch)
    return indices


class TimedIndices:
    """Wraps a batch's indices. Unpickling it in a worker starts the clocks, and unwraps them."""

    def __init__(self, batch: int, indices: Any, setups: Sequence[Setup] = ()) -> None:
        self._arguments = batch, indices, setups

    def __reduce__(self) -> tuple[Any, ...]:
        return start_batch, self._arguments


class QuickRun:
    """A few batches in a row that get next to no attention, because the loop is very quick.

    The code on a batch's way only appends to these lists. `BatchLog` works through them afterwards.
    """

    __slots__ = ("indices", "is_on", "missing_samples", "most_times", "sizes", "times")

    def __init__(self) -> None:
        self.is_on = False
        self.times: list[float] = []  # an arrival, and then each step's end and the next arrival
        self.most_times = 0
        self.sizes: list[int] = []  # of each batch, where the loader has no workers
        self.indices: Any = None  # of the latest such batch
        self.missing_samples = 0  # by which a stream's last batch was short


class Recorder:
    """Wraps the collate function, and records a `BATCH_RECORD` for each batch.

    A worker appends it to the file at `path`. The training process keeps it in `own_rows`, since a
    write would hold up the step. `full_size` is a stream's batch size, by which a short batch is
    told.
    """

    def __init__(
        self,
        collate: Callable[[Any], Any],
        path: Path | None,
        full_size: int | None,
        own_rows: bytearray | None = None,
        quick_run: QuickRun | None = None,
    ) -> None:
        self._quick_run = quick_run
        self._may_have_tokens = True
        self._collate = collate
        self._path = path
        self._full_size = full_size
        self._own_rows = bytearray() if own_rows is None else own_rows
        self._file: io.FileIO | None = None  # opened in a worker

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        enable_stack_dumps()  # a spawned worker inherits no signal handler

    def __call__(self, samples: Any) -> Any:
        # A batch leaves the CPU's caches cold, so each further call or generator here would cost
        # tens of microseconds, which the measured rate would bear.
        short_by = self._full_size - len(samples) if self._full_size else 0
        if (quick_run := self._quick_run) and quick_run.is_on:
            quick_run.missing_samples += short_by
            return self._collate(samples)
        clocks = _CLOCKS
        began = clocks.began
        timed = began or short_by
        info = get_worker_info()
        # In a worker, the default collate function also copies into shared memory. That time is
        # noted, since it belongs to the handoff.
        shares = timed and info is not None and self._collate is default_collate
        collating = time.thread_time() if shares else math.inf
        batch = self._collate(samples)
        for listener in _LISTENERS.values():
            listener.ended(batch)
        if time.monotonic() - clocks.asked_at > _STALL_S:
            clocks.all_until = clocks.batch + _AFTER_STALL
        if not timed:
            return batch
        end_s, thread_s, process_s, queued_s = ended = clocks.read()
        start_s, thread_then_s, process_then_s, queued_then_s = began or ended
        tokens = self._tokens(batch) if self._may_have_tokens else None
        if end_s - start_s < _QUICK_S and not tokens:  # the tokens of every batch are counted
            clocks.skip = _SAMPLED
        worker = info.id if info and _our_worker is None else _our_worker
        cpu_s = thread_s - thread_then_s
        row = _ROW.pack(
            worker or 0,
            clocks.batch,
            start_s,
            end_s,
            cpu_s,
            max(0.0, process_s - process_then_s - cpu_s),
            max(0.0, min(cpu_s, thread_s - collating)),
            queued_s - queued_then_s,
            process_then_s,
            queued_then_s,
            short_by,
            clocks.cores,
            *(tokens or NO_TOKENS),
        )
        if worker is None:
            if len(self._own_rows) < _MOST_OWN_BYTES:  # nobody may be taking them
                self._own_rows += row
        elif self._path:
            try:
                self._file = self._file or _OpenFile(self._path, "a")
                self._file.write(row)
            except OSError as error:  # a lost row must not end a worker
                if raised_by_handler(error):
                    raise
        return batch

    def _tokens(self, batch: Any) -> tuple[int, ...] | None:
        """Counts the batch's tokens.

        Once a batch is not token sequences, no later one is looked at.
        """
        self._may_have_tokens = False
        with suppress_in_script(Exception):
            tokens = count_tokens(batch)
            self._may_have_tokens = tokens is not None
            return tokens
        return None

    def clear(self) -> None:
        if self._path:
            self._path.write_bytes(b"")
        self._own_rows.clear()

    def rows(self, origin: float) -> Array:
        """All the records so far in the order of their batches, with times counted from
        `origin`."""
        data = (self._path.read_bytes() if self._path else b"") + self._own_rows
        rows = np.frombuffer(data, BATCH_RECORD, len(data) // _ROW.size)
        rows = rows[rows["batch"].argsort(kind="stable")]
        rows["start_s"] -= origin
        rows["end_s"] -= origin
        return rows
