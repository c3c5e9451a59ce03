"""Fetches and collates a loader's samples until a deadline, and times each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from time import perf_counter
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, Subset

from ddp_bench.base.suppression import suppress
from ddp_bench.loader.inspection.batches import count_samples


class SampleTimeout(BaseException):
    """Raised inside a sample by the alarm that `breakdown.py` sets, to cut that sample short."""


@dataclass
class Reads:
    """What one stretch of reading cost."""

    samples: int = 0
    # Of the items that were fetched one by one: an index, or a position in an iterable.
    keys: list[Any] = field(default_factory=list)
    times_s: list[float] = field(default_factory=list)

    def add(self, key: Any, time_s: float, samples: int) -> None:
        self.samples += samples
        self.keys.append(key)
        self.times_s.append(time_s)


class SampleReader:
    """Reads and collates a loader's samples in this process, with no workers."""

    def __init__(self, loader: DataLoader[Any], tick: Callable[[], None]) -> None:
        self._loader = loader
        self._tick = tick
        self._dataset: Any = loader.dataset
        self._batched = loader.batch_sampler is not None
        self._iterable = isinstance(self._dataset, IterableDataset)
        # The dataset has a `__getitems__`, so a batch's samples are read in one call.
        self._together = self._batched and _fetches_batches(self._dataset)
        self._stream = iter(self._dataset) if self._iterable else iter(())
        self._positions = count()
        self._sample_s: float | None = None  # for one sample, in the last call of `__getitems__`

    def read(self, deadline: float) -> Reads:
        """Reads batches until the deadline, by `perf_counter`, and at least one sample."""
        reads = Reads()
        with suppress(SampleTimeout):
            for keys in self._batches():
                whole = self._read_batch(keys, reads, deadline)
                if not whole or perf_counter() >= deadline:
                    break
        return reads

    def _batches(self) -> Iterator[list[Any]]:
        """The keys of each batch. A stream's are all None."""
        if self._iterable:
            return ([None] * (self._loader.batch_size or 1) for _ in count())
        if self._loader.batch_sampler is None:
            return ([key] for key in self._loader.sampler)
        return map(list, self._loader.batch_sampler)

    def _read_batch(self, keys: list[Any], reads: Reads, deadline: float) -> bool:
        """Reads and collates a batch. False if the time or the dataset ran out on the way."""
        if self._together:
            return self._read_together(keys, reads, deadline)
        items: list[Any] = []
        with suppress(StopIteration):
            for key in keys:
                items.append(self._read_one(key, reads))
                self._tick()
                if perf_counter() >= deadline:
                    break
        whole = len(items) == len(keys)
        if items:
            self._try_collate(items if self._batched else items[0], whole)
        return whole

    def _read_one(self, key: Any, reads: Reads) -> Any:
        key = next(self._positions) if self._iterable else key
        fetch = self._stream.__next__ if self._iterable else partial(self._dataset.__getitem__, key)
        start = perf_counter()
        try:
            item = self._fetch(fetch)
        except SampleTimeout:
            reads.add(key, perf_counter() - start, 1)
            raise
        reads.add(key, perf_counter() - start, 1 if self._batched else count_samples(item))
        return item

    def _read_together(self, keys: list[Any], reads: Reads, deadline: float) -> bool:
        """Reads a batch through `__getitems__`, in parts if there may not be time for all of it.

        Each result goes to the collate function as it is, since it may be a ready-made batch.
        """
        batch_size = len(keys)
        while keys:
            size = 1  # the first call shows how many samples there is time for
            if self._sample_s:
                size = max(1, int((deadline - perf_counter()) / self._sample_s))
            part, keys = keys[:size], keys[size:]
            self._try_collate(self._fetch_together(part, reads), len(part) == batch_size)
            if perf_counter() >= deadline:
                break
        return not keys

    def _fetch_together(self, keys: list[Any], reads: Reads) -> Any:
        start = perf_counter()
        reads.samples += len(keys)  # before the call, which the alarm may cut short near its end
        fetched = self._fetch(partial(self._dataset.__getitems__, keys))
        self._sample_s = (perf_counter() - start) / len(keys)
        self._tick()
        return fetched

    def _try_collate(self, samples: Any, whole: bool) -> None:
        """Collates them. A collate function may refuse a part of a batch, which is no error."""
        try:
            self._collate(samples)
        except Exception:
            if whole:
                raise

    # The stack sampler knows these two methods by name, and tells fetching from collating by them.

    def _fetch(self, fetch: Callable[[], Any]) -> Any:
        return fetch()

    def _collate(self, samples: Any) -> None:
        self._loader.collate_fn(samples)


def _fetches_batches(dataset: Any) -> bool:
    if isinstance(dataset, Subset):  # whose `__getitems__` only passes the call on
        return _fetches_batches(dataset.dataset)
    return callable(getattr(dataset, "__getitems__", None))
