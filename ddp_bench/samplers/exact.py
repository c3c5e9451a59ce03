"""Every sample exactly once, for evaluation, and totals over ranks."""

from collections.abc import Iterator, Sized

import torch
import torch.distributed as dist

from ddp_bench.samplers.base import RankSampler, as_ints


class DistributedExactSampler(RankSampler[int]):
    """Gives each sample to exactly one rank, with no repeats. It is for evaluation.

    Ranks may differ by a batch, so nothing inside the loop may communicate: call `model.module`
    and not the DDP wrapper, and add up afterwards with `sum_over_ranks`.

    Args:
        dataset: The dataset, of which only the length is used.
        num_replicas: The number of ranks. The default is the process group's, or 1.
        rank: This process's rank. The default is the process group's, or 0.
        shuffle: Whether to shuffle the samples.
        seed: The seed of the order, which must be the same on all ranks.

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
    ) -> None:
        super().__init__(num_replicas, rank, seed)
        self.size = len(dataset)
        self.shuffle = shuffle

    def __len__(self) -> int:
        return len(range(self.rank, self.size, self.num_replicas))

    def __iter__(self) -> Iterator[int]:
        if self.shuffle:
            order = self._generator().permutation(self.size)
            return as_ints(order[self.rank :: self.num_replicas])
        return iter(range(self.rank, self.size, self.num_replicas))


def sum_over_ranks(
    *values: float | torch.Tensor, group: "dist.ProcessGroup | None" = None
) -> list[float]:
    """Adds numbers up over the ranks, in double precision. Every rank must call it.

    Pass sums and counts, and divide afterwards: a mean of the ranks' means is wrong when their
    counts differ. With NCCL it uses the current GPU, as chosen by `torch.cuda.set_device`.

    Args:
        *values: Numbers, or tensors with one element.
        group: The process group. The default is all ranks.

    Returns:
        The total of each value, as a list.
    """
    totals = torch.tensor([float(value) for value in values], dtype=torch.float64)
    if dist.is_available() and dist.is_initialized():
        if "cpu" not in dist.get_backend_config(group):  # NCCL takes no CPU tensors
            totals = totals.cuda()
        dist.all_reduce(totals, group=group)
    return totals.tolist()
