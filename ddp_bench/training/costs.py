"""Collects what each batch of a user's loader cost to make, and how many samples it holds."""

import os
import weakref
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from ddp_bench.measure.recorder import Recorder, TimedIndices, start_batch
from ddp_bench.schema.trace import BATCH_RECORD, Array

_MOST_PENDING = 2**14


class BatchCosts:
    """Numbers the batches as their indices go out, and matches the workers' records to them."""

    def __init__(self) -> None:
        descriptor = os.memfd_create("ddp-bench")  # needs no disk, and no cleaning up after a kill
        weakref.finalize(self, os.close, descriptor).atexit = False
        self._path = Path(f"/proc/{os.getpid()}/fd/{descriptor}")
        self._recorder: Recorder | None = None
        self._records = np.empty(0, BATCH_RECORD)
        self._pending: deque[tuple[int, int]] = deque(maxlen=_MOST_PENDING)  # number, samples
        self._issued = 0
        self._batched = False
        self.was_ready = False  # the latest batch was there before the loop asked, where known
        self._sampler_iterator: object = None

    def collate(self, loader: DataLoader[Any], collate: Callable[[Any], Any] | None = None) -> Any:
        """A collate function that records each batch, around the loader's own or the given one."""
        self._batched = loader.batch_sampler is not None
        full_size = loader.batch_size if isinstance(loader.dataset, IterableDataset) else None
        self._recorder = Recorder(collate or loader.collate_fn, self._path, full_size)
        return self._recorder

    def indices(self, indices: Any, to_workers: bool) -> Any:
        """What to send in place of a batch's indices. Call it once a batch, in delivery order."""
        number, self._issued = self._issued, self._issued + 1
        samples = len(indices) if self._batched and hasattr(indices, "__len__") else 0
        self._pending.append((number, samples))
        return TimedIndices(number, indices) if to_workers else start_batch(number, indices)

    def follow(self, sampler_iterator: object) -> None:
        """Notes where the indices come from: a new source abandons the old one's batches."""
        if sampler_iterator is not self._sampler_iterator:
            self._sampler_iterator = sampler_iterator
            self.abandon_pending()

    def abandon_pending(self) -> None:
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
        if self._recorder is None:
            return self._records[:0]
        records = self._recorder.rows(0.0)
        self._recorder.clear()
        return records
