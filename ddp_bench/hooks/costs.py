"""Collects what each batch of a user's loader cost to make, and how many samples it holds."""

import os
import tempfile
import weakref
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from ddp_bench.hooks.recorder import Recorder, TimedIndices, start_batch
from ddp_bench.schema.trace import BATCH_RECORD, Array
from ddp_bench.signals import suppress

_MOST_PENDING = 2**14


class BatchCosts:
    """Numbers the batches as their indices go out, and matches the workers' records to them."""

    def __init__(self) -> None:
        self._path: Path | None = None  # of the file that workers write to, once there are some
        self._own_rows = bytearray()
        self._records = np.empty(0, BATCH_RECORD)
        self._pending: deque[tuple[int, int]] = deque(maxlen=_MOST_PENDING)  # number, samples
        self._issued = 0
        self._batched = False
        self.was_ready = False  # the latest batch was there before the loop asked, where known
        self._sampler_iterator: object = None

    def recorder(self, collate: Callable[[Any], Any], full_size: int | None, workers: bool) -> Any:
        """A collate function that calls `collate`, and records each batch."""
        if workers and not self._path:
            with suppress(OSError), tempfile.TemporaryFile() as file:  # a kill leaves nothing
                descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, descriptor).atexit = False
                self._path = Path(f"/proc/{os.getpid()}/fd/{descriptor}")
        return Recorder(collate, self._path, full_size, self._own_rows)

    def new_number(self) -> int:
        self._issued += 1
        return self._issued - 1

    def hand_over(self, number: int, indices: Any, batched: bool, was_ready: bool) -> None:
        """For an iterator of ours, which knows the batch that it is about to return."""
        self._pending.clear()
        self._pending.append((number, _count(indices) if batched else 0))
        self.was_ready = was_ready

    # For torch's iterators: see `_compat.observe_iterators`.

    def collate_for(self, loader: DataLoader[Any]) -> Any:
        self._batched = loader.batch_sampler is not None
        full_size = loader.batch_size if isinstance(loader.dataset, IterableDataset) else None
        return self.recorder(loader.collate_fn, full_size, loader.num_workers > 0)

    def indices(self, indices: Any, to_workers: bool) -> Any:
        """What to send in place of a batch's indices. Call it once a batch, in delivery order."""
        number = self.new_number()
        self._pending.append((number, _count(indices) if self._batched else 0))
        return TimedIndices(number, indices) if to_workers else start_batch(number, indices)

    def follow(self, sampler_iterator: object) -> None:
        """Notes where the indices come from: a new source abandons the old one's batches."""
        if sampler_iterator is not self._sampler_iterator:
            self._sampler_iterator = sampler_iterator
            self._pending.clear()

    def deliver(self) -> tuple[int, int]:
        """The number and the samples of the batch that has just arrived; -1 and 0 if unknown."""
        return self._pending.popleft() if self._pending else (-1, 0)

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
    if type(indices) is list:
        return len(indices)
    with suppress(Exception):
        return len(indices)
    return 0
