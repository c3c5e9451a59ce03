"""What every real training step shares: a meter, the barrier variant and a checksum."""

import hashlib
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from ddp_bench.trials.steps.device import Meter
from ddp_bench.trials.steps.step import DeviceUse, Replay, Step


class RealStep(Step):
    """The base class of steps that really train. A subclass provides `train(batch)`."""

    def __init__(self, device: torch.device, meter: Meter, barrier: bool) -> None:
        self._device = device
        self._meter = meter
        self._barrier = barrier

    def train(self, batch: Any) -> None:
        raise NotImplementedError

    def begin(self) -> None:
        self._meter.begin()

    def __call__(self, batch: Any) -> None:
        self.train(batch)
        if self._barrier:
            on_gpu = self._device.type == "cuda"
            dist.barrier(device_ids=[torch.cuda.current_device()] if on_gpu else None)

    def open_window(self) -> None:
        self._meter.open_window()

    def device_seconds(self, replay: Replay, alone: bool) -> float | None:
        return self._meter.device_seconds(replay, alone)

    def drain(self) -> None:
        self._meter.drain()

    def end(self) -> DeviceUse:
        return self._meter.end()


def digest(parameters: Iterable[torch.Tensor]) -> str:
    """A hash of the parameters' exact bits."""
    summed = hashlib.sha256()
    for parameter in parameters:
        summed.update(parameter.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return summed.hexdigest()
