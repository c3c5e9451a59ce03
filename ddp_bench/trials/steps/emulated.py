"""The emulated accelerator: a small, real DDP model whose step takes the given time in all."""

import contextlib
import hashlib
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddp_bench.base.records.case import Case
from ddp_bench.base.records.synthetic import is_synthetic, parse_recipe
from ddp_bench.trials.steps.paced import PacedStep


class _Model(torch.nn.Module):
    """A tiny model whose all-reduce tells each rank when the others' steps end.

    Its gradient is its input. Each rank fills a slot of its own with the time at which its step
    ends, and DDP's all-reduce hands every rank all of them.
    """

    def __init__(self, ranks: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(ranks, dtype=torch.float64))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.weight.dot(inputs)


class EmulatedStep(PacedStep):
    """A step that takes a given time, and all-reduces between the ranks as a real one does."""

    def __init__(self, case: Case) -> None:
        super().__init__(self._length_s, self._train, case.step.cpu_seconds or 0.0)
        self._case = case
        self._rank = dist.get_rank()
        self._ranks = dist.get_world_size()
        model = _Model(self._ranks)
        self._weight = model.weight
        self._model = DistributedDataParallel(model)
        self._lengths = parse_recipe(case.dataset).length if is_synthetic(case.dataset) else None
        self._calls = -1

    def begin(self) -> None:
        self._calls = -1  # so that the exchange in PacedStep.begin is a synchronized step
        super().begin()

    def _length_s(self, batch: Any) -> float:
        spec = self._case.step
        if self._lengths:  # the given time is that of a batch padded to the longest length
            return spec.emulated_s(len(batch[0])) * int(batch[0].shape[1]) / self._lengths[1]
        return spec.emulated_s(self._case.batch_size)

    def _train(self, ends_s: float) -> float:
        """Runs the model, and returns when the slowest rank's step ends, if this step
        all-reduces."""
        self._calls += 1
        synchronize = self._calls % (self._case.variant.accumulation or 1) == 0
        inputs = torch.zeros_like(self._weight)
        if synchronize:
            inputs[self._rank] = ends_s * self._ranks  # DDP divides by the number of ranks
        with contextlib.nullcontext() if synchronize else self._model.no_sync():
            self._model(inputs).backward()
        if synchronize:
            gradient = self._weight.grad
            self._weight.grad = None
            assert gradient is not None
            self._weight.data.sub_(gradient, alpha=1e-3)
            ends_s = float(gradient.max())
        return ends_s

    def __call__(self, batch: Any) -> None:
        super().__call__(batch)
        if self._case.variant.barrier:
            dist.barrier()

    def checksum(self) -> str:
        return hashlib.sha256(self._weight.detach().numpy().tobytes()).hexdigest()
