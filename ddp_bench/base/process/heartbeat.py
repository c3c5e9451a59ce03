"""Shows that a rank is making progress, and gets its Python stacks when it has stopped."""

import faulthandler
import mmap
import os
import time
from enum import IntEnum
from pathlib import Path

import psutil

from ddp_bench.base.signals import STACK_DUMP, is_handled
from ddp_bench.base.suppression import suppress

STACKS_VARIABLE = "DDP_BENCH_STACKS"  # it names the file that stacks are dumped to
_CELLS_BYTES = 16  # two 64-bit numbers: the count of ticks, and the phase
_DUMP_POLLS = 25  # a dump is looked for so many times,
_DUMP_POLL_S = 0.02  # this far apart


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
            memory = mmap.mmap(-1, _CELLS_BYTES)
        else:
            with path.open("a+b") as file:
                file.truncate(_CELLS_BYTES)
                memory = mmap.mmap(file.fileno(), _CELLS_BYTES)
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
    """The Python stacks of the rank `pid` and of its workers, as far as `most_s` allows.

    `name` is what to call the rank, and `path` is the file that they dump to.
    """
    deadline = time.monotonic() + most_s
    try:
        descendants = psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return f"{name}: gone"
    workers = [process for process in descendants if not _is_helper(process, pid)]
    pids = {name: pid}
    for number, worker in enumerate(workers):
        pids[f"{name}, worker process {number}"] = worker.pid
    parts = []
    for label, process_id in pids.items():
        if time.monotonic() >= deadline:
            break
        parts.append(f"--- {label} ---\n{stack_of(process_id, path)}")
    return "\n".join(parts)


def _is_helper(process: psutil.Process, rank: int) -> bool:
    """Whether it is the rank's fork server or resource tracker, and so no worker."""
    with suppress(psutil.Error):
        helpers = "multiprocessing.forkserver", "multiprocessing.resource_tracker"
        command = " ".join(process.cmdline())
        return process.ppid() == rank and any(name in command for name in helpers)
    return False


def stack_of(pid: int, path: Path) -> str:
    """Has a process dump its stacks to the file at `path`, and returns what it wrote.

    `pid` may also be the id of one of its threads, which is then the only one interrupted.
    """
    with suppress(OSError):
        if is_handled(STACK_DUMP, pid):  # or else the signal would end it
            start = path.stat().st_size
            os.kill(pid, STACK_DUMP)
            if _wait_for_dump(path, start):
                return path.read_bytes()[start:].decode(errors="replace")
    return "no stack: the process did not answer\n"


def _wait_for_dump(path: Path, start: int) -> bool:
    """Waits until the file has grown beyond `start` bytes and then stopped. False if it did not."""
    size = start
    for _ in range(_DUMP_POLLS):
        time.sleep(_DUMP_POLL_S)
        earlier_size = size
        size = path.stat().st_size
        if size > start and size == earlier_size:
            return True
    return False
