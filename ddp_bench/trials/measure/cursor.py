"""Chooses the samples that a run reads, from the user's own sampler."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DistributedSampler, RandomSampler

from ddp_bench.base.errors import UserError
from ddp_bench.loader.hooks.recorder import TimedIndices, start_batch
from ddp_bench.loader.inspection import loaders
from ddp_bench.loader.inspection.loaders import Loader

PARTS = 4  # an epoch that is not shuffled is read in so many parts
_KEPT_INDICES = 250_000  # the most that are kept of each part
# A sampler is slow if its first few draws take longer than this.
_TIMED_DRAWS = 6
_SLOW_DRAWS_S = 0.02
_SCAN_S = 0.5  # the most time to spend on going through the sampler to find the parts


class Cursor:
    """Deals out batches of indices that no earlier run has read, from all along the epoch.

    A shuffled epoch is alike throughout, so its batches are dealt in order. Any other may be sorted
    by cost, so a run takes some consecutive batches from each of its parts in turn. A slow sampler
    is drawn from as the run goes, since a job would wait for it too.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._epochs = itertools.count()
        self._position = 0
        self._parts: list[Iterator[Any]] = []
        self.start_s = 0.0  # the time that the sampler took to give its first batch

    def epoch(self) -> Iterator[tuple[int, Any]]:
        """A whole epoch, in the sampler's own order."""
        return ((0, indices) for indices in self._epoch())

    def seek(self, position: int) -> None:
        """Starts the sampler, and skips what runs in other processes have read."""
        self._parts = self._parts or self._find_parts()
        for _ in itertools.islice(self.deal(1), max(0, position - self._position)):
            pass

    def deal(self, steady_batches: int) -> Iterator[tuple[int, Any]]:
        """Deals batches of indices without end, each with the number of its part.

        Any `steady_batches` in a row come from all parts alike.
        """
        together = max(1, steady_batches // len(self._parts))
        for number, part in itertools.cycle(enumerate(self._parts)):
            for indices in itertools.islice(part, together):
                self._position += 1
                yield number, indices

    def _epoch(self) -> Iterator[Any]:
        loaders.set_epoch(self._loader, next(self._epochs))
        yield from loaders.index_sampler(self._loader)

    def _endless(self, batches: Iterator[Any]) -> Iterator[Any]:
        """These batches, followed by one epoch after another."""
        later = itertools.chain.from_iterable(self._epoch() for _ in itertools.count())
        return itertools.chain(batches, later)

    def _find_parts(self) -> list[Iterator[Any]]:
        """Goes through an epoch once, and returns an endless iterator over each of its parts."""
        began = time.perf_counter()
        epoch = self._epoch()
        first = list(itertools.islice(epoch, 1))
        self.start_s = time.perf_counter() - began
        if not first:
            raise empty_loader_error()
        length = loaders.batches_in(self._loader)
        batches = itertools.chain(first, epoch)
        if not length or length < 2 * PARTS or _is_alike_throughout(self._loader):
            return [self._endless(batches)]
        size = len(first[0]) if hasattr(first[0], "__len__") else 1
        span = length // PARTS
        kept = min(span, max(1, _KEPT_INDICES // max(size, 1)))
        parts: list[list[Any]] = [[] for _ in range(PARTS)]
        scan_began = time.perf_counter()
        for place, indices in enumerate(itertools.islice(batches, span * PARTS)):
            # Keep the middle of each part.
            if 0 <= place % span - (span - kept) // 2 < kept:
                parts[place // span].append(indices)
            slow = time.perf_counter() - scan_began > _SLOW_DRAWS_S
            if slow and place <= _TIMED_DRAWS:
                return [self._endless(batches)]  # its time is part of every batch's
            if time.perf_counter() - scan_began > _SCAN_S:
                parts[-1].append(indices)
                break
        # Each starts in its middle, which is the most typical of it.
        rotated = (part[len(part) // 2 :] + part[: len(part) // 2] for part in parts if part)
        return list(map(itertools.cycle, rotated)) or [itertools.cycle(first)]


def _is_alike_throughout(loader: Loader) -> bool:
    """Whether all parts of the epoch cost the same: it is shuffled, or is a stream."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    shuffles = type(sampler) is RandomSampler or (
        type(sampler) is DistributedSampler and sampler.shuffle
    )
    return loaders.is_stream(loader) or (shuffles and loader.batch_size is not None)


def empty_loader_error() -> UserError:
    return UserError(
        "The loader gives no batches: the dataset is empty, or smaller than one batch with "
        "drop_last. Check its source, or use a smaller batch size."
    )


class TimedSampler:
    """The index sampler of a timed run. It starts each batch's clock, and notes what it dealt."""

    def __init__(self, to_workers: bool) -> None:
        self._send = TimedIndices if to_workers else start_batch
        self.load(iter(()), 0)

    def load(self, source: Iterator[tuple[int, Any]], batches: int) -> None:
        """Sets what the next run is dealt: pairs of a part's number and a batch's indices."""
        self._source = source
        self._batches = batches
        self.sizes: list[int] = []
        self.parts: list[int] = []
        self.draws_s = 0.0  # the time in the sampler, after the first batch

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[Any]:
        asked = time.monotonic()
        for part, indices in self._source:
            if self.sizes:
                self.draws_s += time.monotonic() - asked
            self.sizes.append(len(indices) if hasattr(indices, "__len__") else 1)
            self.parts.append(part)
            yield self._send(len(self.sizes) - 1, indices)
            asked = time.monotonic()
