"""The `spdl` pipeline behind a DataLoader's interface, so that the one timed loop can run it."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from spdl.pipeline import PipelineFailure
from torch.utils.data import DataLoader

from ddp_bench.trials.datasets.pipelines.spdl_threads import batches


class SpdlLoader(DataLoader[Any]):
    """A DataLoader that makes its batches in SPDL's threads.

    `num_workers` is the number of threads. With none, it is a plain DataLoader.
    """

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if not self.num_workers:
            return super().__iter__()
        return self._from_threads()

    def _from_threads(self) -> Iterator[Any]:
        assert self.batch_sampler is not None and self.prefetch_factor
        # The timed loop wraps the indices for a worker, which unwraps them by unpickling.
        # Copying unwraps them too.
        indices = map(copy.copy, self.batch_sampler)
        pin = self.pin_memory and torch.cuda.is_available()
        try:
            yield from batches(self.dataset, indices, self.num_workers, self.prefetch_factor, pin)
        except PipelineFailure as failure:  # whose own message hides the dataset's error
            stage_error = getattr(failure, "exceptions", [failure])[0]
            raise stage_error.__cause__ or stage_error from None
