"""A counter that shows a rank's progress, and the rank's Python stacks for when it stops."""

import faulthandler
import mmap
import os
import time
from collections.abc import Iterable
from enum import IntEnum
from pathlib import Path

import psutil

from ddp_bench.base.signals import STACK_DUMP
from ddp_bench.base.suppression import suppress

STACKS_VARIABLE = "DDP_BENCH_STACKS"


class Phase(IntEnum):
    """What a rank is doing. When all have stopped, those in the lowest phase are the cause."""

    LOADING = 0
    SETTING_UP = 1
    STEPPING = 2
    WAITING = 3


class Heartbeat:
    """A count of ticks and the present phase, in memory shared with whoever watches the rank.

    Without a path it is shared with forks only. A tick is cheap enough for the timed loop.
    """

    def __init__(self, path: Path | None = None) -> None:
        if path is None:
            memory = mmap.mmap(-1, 16)
        else:
            with path.open("a+b") as file:
                file.truncate(16)
                memory = mmap.mmap(file.fileno(), 16)
        self._cells = memoryview(memory).cast("q")

    def tick(self, phase: Phase = Phase.SETTING_UP) -> None:
        self._cells[0] += 1
        self._cells[1] = phase

    @property
    def ticks(self) -> int:
        return self._cells[0]

    @property
    def phase(self) -> Phase:
        return Phase(self._cells[1])


def enable_stack_dumps() -> None:
    """Lets `stacks_of` read the stacks of this process, and of those that it forks."""
    if (path := os.environ.get(STACKS_VARIABLE)) and os.path.isdir(os.path.dirname(path)):
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        faulthandler.register(STACK_DUMP, descriptor, all_threads=True)


def stacks_of(pid: int, name: str, path: Path, most_s: float = 10.0) -> str:
    """The Python stacks of a rank and of its workers, as far as the time allows."""
    deadline = time.monotonic() + most_s
    try:
        descendants = psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return f"{name}: gone"
    workers = (process for process in descendants if not _is_helper(process, pid))
    processes: Iterable[tuple[str, int]] = [
        (name, pid),
        *((f"{name}, worker process {n}", worker.pid) for n, worker in enumerate(workers)),
    ]
    asked = (process for process in processes if time.monotonic() < deadline)
    return "\n".join(f"--- {label} ---\n{stack_of(process, path)}" for label, process in asked)


def _is_helper(process: psutil.Process, rank: int) -> bool:
    """Whether it is the rank's fork server or resource tracker, and so no worker."""
    with suppress(psutil.Error):
        helpers = "multiprocessing.forkserver", "multiprocessing.resource_tracker"
        command = " ".join(process.cmdline())
        return process.ppid() == rank and any(name in command for name in helpers)
    return False


def stack_of(pid: int, path: Path) -> str:
    """Given a thread's id, the signal goes to that thread and interrupts no other."""
    with suppress(OSError):
        caught = Path(f"/proc/{pid}/status").read_text().split("SigCgt:")[1].split()[0]
        if int(caught, 16) >> (STACK_DUMP - 1) & 1:  # or else the signal would end it
            before = size = path.stat().st_size
            os.kill(pid, STACK_DUMP)
            for _ in range(25):
                time.sleep(0.02)
                last = size
                size = path.stat().st_size
                if before < last == size:  # it has written, and has finished
                    return path.read_bytes()[before:].decode(errors="replace")
    return "no stack: the process did not answer\n"
