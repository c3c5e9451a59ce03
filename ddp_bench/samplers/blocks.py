"""A sampler that gives each rank runs of consecutive samples, as time series need."""

from collections.abc import Iterator, Sized
from itertools import chain

import numpy as np

from ddp_bench.samplers.base import RankSampler, as_ints, positive


class DistributedBlockSampler(RankSampler[int]):
    """Gives each rank runs of consecutive samples, and equally many. It is for time series.

    To even the ranks out, the last block starts early and some blocks repeat.

    Args:
        dataset: The dataset, of which only the length is used.
        num_replicas: The number of ranks. The default is the process group's, or 1.
        rank: This process's rank. The default is the process group's, or 0.
        shuffle: Whether to reorder the blocks. The samples within a block keep their order.
        seed: The seed of the order, which must be the same on all ranks.
        drop_last: Whether to leave samples out, instead of repeating some.
        block_size: The length of the blocks, which are dealt in turn. By default a rank gets one.

    Raises:
        ValueError: An argument is out of range.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        *,
        block_size: int | None = None,
    ) -> None:
        super().__init__(num_replicas, rank, seed)
        self.size = len(dataset)
        self.shuffle = shuffle
        self.drop_last = drop_last
        if block_size is None:
            block_size = self._divide(self.size, self.num_replicas) or 1
        self.block_size = min(positive("block_size", block_size), self.size or 1)
        self._blocks = self._divide(self.size, self.block_size)

    def __len__(self) -> int:
        return self._divide(self._blocks, self.num_replicas) * self.block_size

    def __iter__(self) -> Iterator[int]:
        starts = np.minimum(np.arange(self._blocks) * self.block_size, self.size - self.block_size)
        if self.shuffle:
            self._generator().shuffle(starts)
        dealt = np.resize(starts, len(self) // self.block_size * self.num_replicas)
        own = as_ints(dealt[self.rank :: self.num_replicas])
        return chain.from_iterable(range(start, start + self.block_size) for start in own)

    def _divide(self, total: int, parts: int) -> int:
        """Rounds down with `drop_last`, and up without it."""
        return total // parts if self.drop_last else -(-total // parts)
