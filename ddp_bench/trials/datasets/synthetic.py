"""Tensors that cost what the user says."""

import time
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, default_collate

from ddp_bench.base.process.cpu_load import spend_cpu
from ddp_bench.base.records.synthetic import Recipe

_CLASSES = 10


class Synthetic(Dataset[tuple[torch.Tensor, int]]):
    """A dataset whose samples take the CPU time and the waiting that its `Recipe` gives."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        shape = recipe.length[1:] if recipe.length else recipe.shape
        self._values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        if recipe.length:
            shortest, longest = recipe.length
            # Log-uniform: many short sequences and a few long ones, as in text and speech.
            logs = np.random.default_rng(0).uniform(
                np.log(shortest), np.log(longest), recipe.samples
            )
            self.lengths = np.exp(logs).round().astype(np.int64)

    @property
    def targets(self) -> np.ndarray[Any, Any]:
        return np.arange(len(self)) % _CLASSES

    def __len__(self) -> int:
        return self.recipe.samples

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        recipe = self.recipe
        spend_cpu(recipe.cpu)
        stalls = index % recipe.stall_every == recipe.stall_every - 1
        if asleep := recipe.wait + (recipe.stall if stalls else 0.0):
            time.sleep(asleep)
        values = self._values[: self.lengths[index]] if recipe.length else self._values
        return values, index % _CLASSES


def pad_collate(samples: list[tuple[torch.Tensor, int]]) -> tuple[torch.Tensor, torch.Tensor]:
    values, labels = zip(*samples, strict=True)
    return pad_sequence(list(values), batch_first=True), default_collate(list(labels))
