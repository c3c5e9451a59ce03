"""What the training process does between two batches: its CPU time, its wait for a core, and
whether it stepped an optimizer, saved a file or read another loader."""

import contextlib
import functools
import os
import threading
import time
from pathlib import Path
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


class CpuClocks:
    """Reads the CPU time of the process and of the calling thread, and the run-queue delay of the
    threads that run a step: the caller, and those that run backward passes on a GPU.

    It is read twice a batch, so unlike `scheduler_seconds` it keeps the kernel's files open.
    """

    def __init__(self) -> None:
        self._files: list[Any] = []

    def find_threads(self) -> None:
        self._files = []
        for task in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):  # the thread has ended, or the kernel keeps no count
                ours = int(task.name) == threading.get_native_id()
                if ours or (task / "comm").read_text().startswith("pt_autograd"):
                    self._files.append((task / "schedstat").open("rb", buffering=0))

    def read(self) -> tuple[float, float, float]:
        queued_ns = 0
        try:
            for file in self._files:
                queued_ns += int(os.pread(file.fileno(), 64, 0).split()[1])
        except ProcessLookupError:
            self.close()
        return time.process_time(), time.thread_time(), queued_ns / 1e9

    def close(self) -> None:
        while self._files:
            self._files.pop().close()

    __del__ = close
