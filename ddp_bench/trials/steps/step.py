"""What the timed loop asks of whatever consumes its batches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ddp_bench.base.records.trace import Trace

# Feeds the step batches that are already in memory, for about so many seconds.
Replay = Callable[[float], Trace]


@dataclass(frozen=True)
class DeviceUse:
    """What the device did between `begin` and `end`. None: not measured."""

    busy_s: list[float] | None = None  # for each step of an emulated device
    gpu_memory_bytes: int | None = None
    nvml_utilization: float | None = None  # 0 to 1
    all_reduce_s: float | None = None  # in all


class Step:
    """A training step. This base class does nothing, so the loop only drains the loader."""

    lockstep = False  # whether a call waits for the other ranks' calls

    def begin(self) -> None:
        """An epoch starts. All ranks call this together, outside the timed part."""

    def open_window(self) -> None:
        """The steady part of the run starts."""

    def __call__(self, batch: Any) -> None:
        """Train on one batch, without waiting for the device."""

    def drain(self) -> None:
        """Wait until the device has done all that it was given: the timed part's last act."""

    def end(self) -> DeviceUse:
        """Called after `drain`, outside the timed part."""
        return DeviceUse()

    def device_seconds(self, replay: Replay, alone: bool) -> float | None:
        """The device's own time for one step; None with no GPU. `alone`: there is one rank."""
        return None

    def checksum(self) -> str | None:
        """A digest of the parameters, equal on replicas that agree; None without a model."""
        return None
