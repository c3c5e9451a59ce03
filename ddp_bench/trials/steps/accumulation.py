"""Gradient accumulation that also saves the communication."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Accumulation:
    """Counts batches, and lets only the last of every `steps` all-reduce.

    The count runs on from one epoch to the next, so that short epochs too make 1/steps of the
    all-reduces.
    """

    def __init__(self, model: nn.Module, steps: int | None) -> None:
        self.steps = steps or 1
        self._model = model
        self._batches = 0

    @contextmanager
    def batch(self) -> Iterator[bool]:
        """Goes around both the forward and the backward pass. Yields whether to update after."""
        self._batches += 1
        last = self._batches % self.steps == 0
        if isinstance(self._model, DistributedDataParallel) and not last:
            with self._model.no_sync():
                yield last
        else:
            yield last
