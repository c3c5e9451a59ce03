"""Collects what each batch of a user's loader cost to make, and how many samples it holds."""

import os
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from ddp_bench.base.files import unnamed_file
from ddp_bench.base.records.trace import BATCH_RECORD, Array
from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.loader.hooks.recorder import QuickRun, Recorder, Setup, TimedIndices, start_batch

_MOST_PENDING = 2**14  # a bound on the batches and records that wait to be matched


class BatchCosts:
    """Numbers the batches as their indices go out, and matches the workers' records to them."""

    def __init__(self) -> None:
        self._path: Path | None = None  # of the file that workers write to, once there are some
        self._own_rows = bytearray()
        self._records = np.empty(0, BATCH_RECORD)
        # The batches that have gone out and not come back: their number, samples and indices.
        self._pending: deque[tuple[int, int, Any]] = deque(maxlen=_MOST_PENDING)
        self._issued = 0
        self._batched = False  # the sampler gives lists of indices
        self._stream = False
        self._workers = 0
        self._to_set_up = 0  # the workers that have not yet been sent the setups in this epoch
        self.worker_setups: list[Setup] = []
        self.rank_setups: list[Setup] = []  # for the training process, if there are no workers
        self.first_draw_s = 0.0  # the time in the sampler for an epoch's first batch
        self.draws_s = 0.0  # and for the others
        self._latest_draw_s = 0.0
        self.quick_run = QuickRun()
        self.allows_quick_runs = True
        self.was_ready = False  # the latest batch was there before the loop asked, where known

    def recorder(self, collate: Callable[[Any], Any], full_size: int | None, workers: bool) -> Any:
        """A collate function that calls `collate`, and records each batch."""
        if workers and not self._path:
            # The file has no name, so a killed job leaves nothing behind.
            with suppress_in_script(OSError):
                descriptor = unnamed_file()
                weakref.finalize(self, os.close, descriptor).atexit = False
                self._path = Path(f"/proc/{os.getpid()}/fd/{descriptor}")
        quick_run = None if workers else self.quick_run
        return Recorder(collate, self._path, full_size, self._own_rows, quick_run)

    def new_number(self) -> int:
        self._issued += 1
        return self._issued - 1

    def hand_over(self, number: int, indices: Any, batched: bool, was_ready: bool) -> None:
        """Notes the batch that our own iterator is about to return."""
        self._pending.clear()
        self._pending.append((number, _count(indices) if batched else 0, indices))
        self.was_ready = was_ready
        self.allows_quick_runs = False

    def drew(self, seconds: float, is_first: bool) -> None:
        """Notes the time that the sampler took to give a batch's indices."""
        if is_first:
            self.first_draw_s = seconds
        else:
            self.draws_s += seconds
            self._latest_draw_s = seconds

    # For torch's iterators: see `_compat.observe_iterators`.

    def collate_for(self, loader: DataLoader[Any]) -> Any:
        """The recording collate function for one of torch's iterators over this loader."""
        self._batched = loader.batch_sampler is not None
        self._workers = loader.num_workers
        self._stream = isinstance(loader.dataset, IterableDataset)
        # A stream's workers may skip batches, and a setup must hear of each batch.
        self.allows_quick_runs = not (self._stream if self._workers else self.rank_setups)
        full_size = loader.batch_size if self._stream else None
        return self.recorder(loader.collate_fn, full_size, loader.num_workers > 0)

    def indices(self, indices: Any, is_first: bool, draw_s: float, outstanding: int | None) -> Any:
        """What to send in place of a batch's indices, which the sampler has just given.

        `is_first` marks an epoch's first batch. `outstanding` batches are with the workers; it is
        None if there are no workers.
        """
        if is_first:  # the batches of an earlier epoch were abandoned
            self._to_set_up = self._workers
            self._pending.clear()
        self.drew(draw_s, is_first)
        if self._stream and outstanding is not None:  # a worker that has run out skips its batches
            while len(self._pending) > outstanding + 1:
                self._pending.popleft()
        number = self.new_number()
        self._pending.append((number, _count(indices) if self._batched else 0, indices))
        if outstanding is None:
            return start_batch(number, indices, self.rank_setups)
        self._to_set_up -= 1
        return TimedIndices(number, indices, self.worker_setups if self._to_set_up >= 0 else ())

    def quick_indices(self, indices: Any) -> Any:
        """Stands in for `indices` during a quick run, where the loader has no workers."""
        run = self.quick_run
        run.indices = indices
        run.sizes.append(_count(indices) if self._batched else 0)
        return indices

    def end_quick_run(self, batches: int) -> tuple[Sequence[int], list[int]]:
        """Ends the quick run, and returns its batches' numbers and samples, as `deliver` would."""
        run = self.quick_run
        sizes = run.sizes[:batches]
        missing = run.missing_samples
        run.is_on = False
        run.sizes = []
        run.indices = None
        run.missing_samples = 0
        if not sizes:
            delivered = [self.deliver() for _ in range(batches)]
            return [number for number, _ in delivered], [size for _, size in delivered]
        self.draws_s += self._latest_draw_s * batches  # the latest timed draw stands for these
        sizes[-1] -= missing
        self._issued += batches
        return range(self._issued - batches, self._issued), sizes

    @property
    def awaited(self) -> Any:
        """The indices of the next batch from one of torch's iterators."""
        if self.quick_run.is_on:
            run = self.quick_run
            return run.indices if run.sizes else self._pending[len(run.times) // 2 - 1][2]
        return self._pending[0][2] if self._pending else None

    def deliver(self) -> tuple[int, int]:
        """The number and the samples of the batch that has just arrived; -1 and 0 if unknown."""
        return self._pending.popleft()[:2] if self._pending else (-1, 0)

    def take_records(self, numbers: Array) -> Array:
        """Removes and returns these batches' records. `batch` becomes a position in `numbers`."""
        records = np.concatenate([self._records, self.drain()])
        self._records = records[records["batch"] > numbers.max()][-_MOST_PENDING:]
        positions = np.minimum(numbers.searchsorted(records["batch"]), len(numbers) - 1)
        wanted = numbers[positions] == records["batch"]
        records["batch"] = positions
        taken: Array = records[wanted]
        return taken[taken["batch"].argsort()]

    def drain(self) -> Array:
        """Empties the file that the workers write to. A record written meanwhile is lost."""
        reader = Recorder(list, self._path, None, self._own_rows)
        records = reader.rows(0.0)
        reader.clear()
        return records


def _count(indices: Any) -> int:
    """The number of indices, or 0 if they cannot be counted."""
    if type(indices) is list:
        return len(indices)
    with suppress_in_script(Exception):
        return len(indices)
    return 0
