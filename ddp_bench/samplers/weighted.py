"""Weighted draws, for imbalanced classes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ddp_bench.base.errors import UserError
from ddp_bench.samplers.base import RankSampler, as_ints, per_sample, positive


class DistributedWeightedSampler(RankSampler[int]):
    """Draws samples in proportion to their weights, and equally many on every rank.

    It is for imbalanced classes: `DistributedWeightedSampler.from_labels(labels)` draws each class
    equally often. There may be more than 2**24 weights, the limit of `torch.multinomial`.

    Args:
        weights: One weight for each sample.
        num_samples: An epoch's draws on all ranks together, rounded up to a multiple of the ranks.
        replacement: Whether a sample may be drawn twice in an epoch.
        num_replicas: The number of ranks. The default is the process group's, or 1.
        rank: This process's rank. The default is the process group's, or 0.
        seed: The seed of the order, which must be the same on all ranks.

    Raises:
        ValueError: An argument is out of range.
    """

    def __init__(
        self,
        weights: Any,
        num_samples: int | None = None,
        replacement: bool = True,
        *,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(num_replicas, rank, seed)
        weights = per_sample("weights", weights, float)
        if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
            raise UserError("weights must be finite, none negative and one at least above 0.")
        self.weights = weights / weights.max()
        self.replacement = replacement
        most = len(weights) if replacement else int(np.count_nonzero(self.weights))
        self.num_samples = most if num_samples is None else positive("num_samples", num_samples)
        if not replacement and self.num_samples > most:
            raise UserError(
                f"num_samples is {num_samples}, but only {most} samples have a weight: "
                "ask for fewer, or pass replacement=True."
            )

    @classmethod
    def from_labels(cls, labels: Any, **arguments: Any) -> "DistributedWeightedSampler":
        """Draws every class equally often. The other arguments are the constructor's."""
        labels = per_sample("labels", labels)
        _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        return cls(1 / sizes[classes], **arguments)

    def __len__(self) -> int:
        return -(-self.num_samples // self.num_replicas)

    def __iter__(self) -> Iterator[int]:
        if self.replacement:  # draws are independent, so each rank makes only its own
            shares = self.weights / self.weights.sum()
            return as_ints(self._generator(self.rank).choice(len(shares), len(self), p=shares))
        # Sorting by log weight plus Gumbel noise is the same as drawing one after another.
        weighted = np.flatnonzero(self.weights)
        keys = np.log(self.weights[weighted]) + self._generator().gumbel(size=len(weighted))
        order = np.resize(weighted[np.argsort(-keys)], len(self) * self.num_replicas)
        return as_ints(order[self.rank :: self.num_replicas])
