"""What the training process does between two batches: whether it stepped an optimizer, saved a
file or read another loader."""

import functools
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook


class Activity:
    """Counters for the whole process."""

    def __init__(self) -> None:
        self.interruptions = 0  # batches from any loader, and calls of torch.save
        self._optimizer_steps = 0
        self._optimizer_stepped = False

    def count_optimizer_steps_and_saves(self) -> None:
        """Hooks torch. Only `run` does, so that `adaptive` leaves the rest of a script alone."""
        stock_save = torch.save

        @functools.wraps(stock_save)
        def save(*args: Any, **kwargs: Any) -> None:
            self.interruptions += 1
            stock_save(*args, **kwargs)

        def note_step(*_: object) -> None:
            self._optimizer_stepped = True  # a counter would make torch.compile recompile

        torch.save = torch.serialization.save = save
        register_optimizer_step_post_hook(note_step)

    def optimizer_steps(self) -> int:
        """Grows by one if any optimizer has stepped since the last call."""
        if self._optimizer_stepped:
            self._optimizer_stepped = False
            self._optimizer_steps += 1
        return self._optimizer_steps


ACTIVITY = Activity()
