"""The record of a loader's tuning, which its script can read as `loader.tuning_report`."""

import logging
import os
from dataclasses import dataclass, field

import torch.distributed as dist

from ddp_bench.schema.settings import Settings

_log = logging.getLogger("ddp_bench")


def global_rank() -> int:
    if dist.is_available() and dist.is_initialized():
        return int(dist.get_rank())
    return int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0)


def log_line(loader_name: str, text: str) -> None:
    """On rank 0 only. It is a warning so that it shows where logging has not been set up."""
    if global_rank() == 0:
        _log.warning("ddp-bench: %s: %s", loader_name, text)


@dataclass(frozen=True)
class AppliedChange:
    at_s: float  # since the loader's first epoch began
    batch: int  # the batches that it had given by then, over all epochs
    settings: Settings
    reason: str


@dataclass
class TuningReport:
    """It is kept up to date as the job runs. Worker counts are per rank."""

    given: Settings  # what the script asked for
    settings: Settings  # in use now
    recommended: Settings  # to write into the script
    gain: float | None = None  # the measured rate of the first tuning's result over that of `given`
    changes: list[AppliedChange] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what was left alone, and why

    def __str__(self) -> str:
        lines = [f"Began with {self.given}."]
        lines += [f"{c.at_s:7.1f} s  {c.settings}: {c.reason}" for c in self.changes]
        lines += self.notes
        gain = f" Measured: {self.gain:.2f} times the first rate." if self.gain else ""
        return "\n".join([*lines, f"Write into the script: {self.recommended}.{gain}"])
