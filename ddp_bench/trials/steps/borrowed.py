"""The training step that the user passed to `autotune`, run in their own rank."""

from collections.abc import Callable
from typing import Any

import torch

from ddp_bench.trials.steps.device import CudaMeter, Meter
from ddp_bench.trials.steps.real import RealStep


class StepError(Exception):
    """The user's step raised. Unlike a loader's failure, that ends the tuning."""


class BorrowedStep(RealStep):
    """Calls the user's own `step(batch)` as a trial's step."""

    # As far as we can tell, the user's step holds a collective.
    lockstep = True

    def __init__(self, step: Callable[[Any], Any]) -> None:
        gpus = _gpus_in_use()
        self.device = gpus[0] if gpus else torch.device("cpu")
        super().__init__(self.device, CudaMeter(gpus, borrowed=True) if gpus else Meter(), False)
        self._step = step

    def train(self, batch: Any) -> None:
        try:
            self._step(batch)
        except Exception as error:
            raise StepError(f"{type(error).__name__}: {error}") from error


def _gpus_in_use() -> list[torch.device]:
    """The GPUs that hold this process's tensors, the current one first. Many scripts never call
    `set_device`, so the current one alone may be the wrong one. CUDA is not started for this."""
    if not torch.cuda.is_initialized():
        return []
    used = [n for n in range(torch.cuda.device_count()) if torch.cuda.memory_allocated(n)]
    current = torch.cuda.current_device()
    return [torch.device("cuda", n) for n in sorted(used or [current], key=lambda n: n != current)]
