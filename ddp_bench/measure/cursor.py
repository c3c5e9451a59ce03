"""Which samples a run reads: the next ones of the user's own sampler."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from ddp_bench.data.loaders import Loader, index_sampler, set_epoch
from ddp_bench.measure.recorder import TimedIndices, start_batch


class Cursor:
    """The sampler's batches of indices, epoch after epoch. It is kept between runs, so that each
    reads samples not read before, and a sampler that is slow to start is started once."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._epochs = itertools.count()
        self._position = 0
        self._current: Iterator[Any] | None = None
        self.start_s = 0.0

    def epoch(self) -> Iterator[Any]:
        set_epoch(self._loader, next(self._epochs))
        yield from index_sampler(self._loader)

    def seek(self, position: int) -> None:
        """Moves on to `position`, with the sampler started."""
        for _ in itertools.islice(self, max(0, position - self._position)):
            pass
        if self._current is None:
            self._open()

    def _open(self) -> bool:
        began, epoch = time.perf_counter(), self.epoch()
        first = list(itertools.islice(epoch, 1))
        self.start_s = time.perf_counter() - began
        self._current = itertools.chain(first, epoch)
        return bool(first)

    def __iter__(self) -> Iterator[Any]:
        while self._current is not None or self._open():
            assert self._current is not None
            for indices in self._current:
                self._position += 1
                yield indices
            self._current = None


class TruncatedSampler:
    """An index sampler that ends the epoch early. The loader then runs dry and stops its workers
    just as it does at the end of a real one."""

    def __init__(self, to_workers: bool) -> None:
        self._send = TimedIndices if to_workers else start_batch
        self.load(iter(()), 0)

    def load(self, source: Iterator[Any], batches: int) -> None:
        self._source, self._batches = source, batches
        self.drawn = self.indices = 0

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[Any]:
        for indices in itertools.islice(self._source, self._batches - self.drawn):
            self.indices += len(indices) if hasattr(indices, "__len__") else 1
            self.drawn += 1
            yield self._send(self.drawn - 1, indices)
