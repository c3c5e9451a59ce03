"""What the training process does between two batches: whether it stepped an optimizer, saved a
file or read another loader."""

import time

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.serialization import register_package

from ddp_bench.job.in_rank.periods import LateSteps

_BEFORE_TORCHS_OWN = -7919  # a priority for `register_package`; it must be unique


class Activity:
    """Counts events in the whole process, so that each loader's log can see them between
    batches."""

    def __init__(self) -> None:
        self.interruptions = 0  # batches from any loader, and tensors that torch.save wrote
        self.late: LateSteps | None = None  # from an epoch's end until the next training batch
        self.knows_training_loader = False  # an optimizer has stepped on some loader's batches
        self._optimizer_steps = 0
        self._optimizer_stepped = False

    def count_optimizer_steps_and_saves(self) -> None:
        """Hooks torch. Only `run` does, so that `adaptive` leaves the rest of a script alone."""

        def note_save(storage: object) -> None:
            self.interruptions += 1

        def note_step(*_: object) -> None:
            self._optimizer_stepped = True  # a counter would make torch.compile recompile
            if not torch.compiler.is_compiling() and (late := self.late):
                late.steps += 1
                late.seconds = time.monotonic() - late.began

        # torch.save asks each such function in turn where a tensor lives. This one never answers.
        register_package(_BEFORE_TORCHS_OWN, note_save, lambda storage, location: None)
        register_optimizer_step_post_hook(note_step)

    def optimizer_steps(self) -> int:
        """Returns a count that grows by one if any optimizer has stepped since the last call."""
        if self._optimizer_stepped:
            self._optimizer_stepped = False
            self._optimizer_steps += 1
        return self._optimizer_steps


ACTIVITY = Activity()
