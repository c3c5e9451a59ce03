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
    """Raised inside a sample, to cut it short."""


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
    """Reads and collates a loader's samples in this process, with no workers.

    The stack sampler knows `_fetch` and `_collate` by name.
    """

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
        self._sample_s = float("inf")  # the time for one sample, in the last such call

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
        items: list[Any] = []
        with suppress(StopIteration):
            while len(items) < len(keys) and not (items and perf_counter() >= deadline):
                if self._together:  # as many as there is time for
                    count_left = max(1, int((deadline - perf_counter()) / self._sample_s))
                    items += self._read_together(keys[len(items) : len(items) + count_left], reads)
                else:
                    items.append(self._read_one(keys[len(items)], reads))
                self._tick()
        whole = len(items) >= len(keys)
        try:
            if items:
                self._collate(items if self._batched else items[0])
        except Exception:
            if whole:  # a collate function may refuse a part of a batch, which is no error
                raise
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

    def _read_together(self, keys: list[Any], reads: Reads) -> list[Any]:
        reads.samples += len(keys)
        start = perf_counter()
        items = list(self._fetch(partial(self._dataset.__getitems__, keys)))
        self._sample_s = (perf_counter() - start) / len(keys)
        return items

    def _fetch(self, fetch: Callable[[], Any]) -> Any:
        return fetch()

    def _collate(self, samples: Any) -> None:
        self._loader.collate_fn(samples)


def _fetches_batches(dataset: Any) -> bool:
    if isinstance(dataset, Subset):  # whose `__getitems__` only passes the call on
        return _fetches_batches(dataset.dataset)
    return callable(getattr(dataset, "__getitems__", None))
