"""What the training process does between two batches: whether it stepped an optimizer, saved a
file or read another loader."""

import time

from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.serialization import register_package

from ddp_bench.job.in_rank.periods import LateSteps

_BEFORE_TORCHS_OWN = -7919  # a priority for `register_package`; it must be unique


class Activity:
    """Counts events in the whole process, which all the loaders' logs share.

    Each log reads the counts as it hands a batch over, and again when the next one is asked for.
    If they have changed, that event happened during the step. All of it runs on the script's
    threads.
    """

    def __init__(self) -> None:
        # The batches that any loader has given, and the tensors that torch.save has written. A step
        # in which this grew is more readily taken for a pause.
        self.interruptions = 0
        # Counts the optimizer steps that come after a loader's epoch has ended, as when a wrapper
        # has read ahead or replays batches. `reporting` sets it as the epoch ends, and `batch_log`
        # clears it at the next training batch.
        self.late: LateSteps | None = None
        # `batch_log` sets this once an optimizer has stepped on some loader's batches. From then
        # on, `monitor` takes a loader without such steps for a validation loader.
        self.knows_training_loader = False
        self._optimizer_steps = 0
        self._optimizer_stepped = False

    def count_optimizer_steps_and_saves(self) -> None:
        """Hooks torch. Only `run` calls it, since `ddp_bench.adaptive` leaves the rest of a script
        alone."""

        def note_save(storage: object) -> None:
            self.interruptions += 1

        def note_step(*_: object) -> None:
            # torch.compile may trace this hook, and would compile again whenever a counter in it
            # changed. So it sets a flag, and a compiled step is not counted in `late`.
            self._optimizer_stepped = True
            if not is_dynamo_compiling() and (late := self.late):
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
