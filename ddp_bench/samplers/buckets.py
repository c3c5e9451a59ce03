"""Batches of like length, for samples that are padded."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ddp_bench.samplers.base import RankSampler, per_sample, positive


class DistributedBucketSampler(RankSampler[list[int]]):
    """A batch sampler under which all ranks get samples of like length at each step.

    It cuts padding, and the time that ranks wait for each other. In each epoch, the shuffled
    samples are sorted by length within pools, and cut into steps, which are shuffled. Up to
    `num_replicas - 1` samples repeat so that the ranks stay even.

    Args:
        lengths: The length of each sample.
        batch_size: The samples in each rank's batch.
        num_replicas: The number of ranks. The default is the process group's, or 1.
        rank: This process's rank. The default is the process group's, or 0.
        shuffle: Whether to shuffle the samples and the steps.
        seed: The seed of the order, which must be the same on all ranks.
        drop_last: Whether to leave out the short last step, instead of repeating samples.
        pool_steps: The steps that are sorted together. Smaller pools mix more, and pad more.

    Raises:
        ValueError: An argument is out of range.
    """

    def __init__(
        self,
        lengths: Any,
        batch_size: int,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        pool_steps: int = 100,
    ) -> None:
        super().__init__(num_replicas, rank, seed)
        self.lengths = per_sample("lengths", lengths, float)
        self.batch_size = positive("batch_size", batch_size)
        self.pool_steps = positive("pool_steps", pool_steps)
        self.shuffle = shuffle
        self.drop_last = drop_last

    def __len__(self) -> int:
        steps, rest = divmod(len(self.lengths), self.batch_size * self.num_replicas)
        return steps + 1 if rest and not self.drop_last else steps

    def __iter__(self) -> Iterator[list[int]]:
        size = len(self.lengths)
        ranks = self.num_replicas
        random = self._generator()
        order = random.permutation(size) if self.shuffle else np.arange(size)
        step_size = self.batch_size * ranks
        whole, rest = np.split(order, [size - size % step_size])
        for start in range(0, len(whole), self.pool_steps * step_size):
            pool = whole[start : start + self.pool_steps * step_size]
            pool[:] = pool[np.argsort(self.lengths[pool], kind="stable")]

        # Neighbours in length go to different ranks, so both a batch's longest sample and its
        # total length are alike on all of them.
        steps = whole.reshape(-1, self.batch_size, ranks)
        if self.shuffle:
            steps = random.permuted(random.permutation(steps), axis=2)
        for step in steps:
            yield step[:, self.rank].tolist()
        if len(rest) and not self.drop_last:
            # Repeat the first few samples, so that the last step divides among the ranks.
            rest = np.concatenate([rest, np.resize(order, -size % ranks)])
            yield rest[np.argsort(self.lengths[rest], kind="stable")][self.rank :: ranks].tolist()
