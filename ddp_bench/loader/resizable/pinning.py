"""Copies batches to pinned memory where the script asks for it, as torch's pin thread does."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from ddp_bench.base import _compat

Pin = Callable[[Any], Any]  # from a batch to its pinned copy


def pin_function() -> Pin | None:
    """Pins for the device that is current now, from any thread. None without an accelerator."""
    if not torch.accelerator.is_available():
        return None
    device = torch.get_device_module(torch.accelerator.current_accelerator())
    index = device.current_device()
    prepared = threading.local()  # its `done` is set in each thread that is ready to pin
    prepared.done = True

    def pin(batch: Any) -> Any:
        if not hasattr(prepared, "done"):
            torch.set_num_threads(1)  # for this thread, or the copy would take every core
            device.set_device(index)
            prepared.done = True
        return _compat.pin_memory(batch)

    return pin
