"""Pausing and killing the processes of a user's command, so that none runs an exit handler."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

# These remove the job's semaphores and shared memory once it has gone, and then leave.
_CLEANERS = ("multiprocessing.resource_tracker", "torch_shm_manager")


def pause_launchers(root: int, ranks: Sequence[int]) -> None:
    """Stops the processes above the ranks, such as the parent under `mp.spawn`, which would go on
    with the script if a rank crashed. torchrun's agent runs on, since it serves the job's store."""
    with suppress(psutil.Error):
        above = {parent for pid in ranks for parent in psutil.Process(pid).parents()}
        agents = {
            psutil.Process(pid).ppid()
            for pid in ranks
            if "TORCHELASTIC_RUN_ID" in psutil.Process(pid).environ()
        }
        for process in above & _processes_of(root):
            if process.pid not in {*ranks, *agents}:
                process.suspend()


def kill_all(root: int) -> None:
    """Kills the command, except for the caller. All its processes are stopped first: one that saw
    another die would handle that, perhaps by saving a checkpoint."""
    stopped: set[psutil.Process] = set()
    while found := _processes_of(root) - stopped:  # again, in case one has just forked
        for process in found:
            with suppress(psutil.Error):
                process.suspend()
        stopped |= found
    # Youngest first: the kernel wakes a stopped process group whose parent has died.
    for process in sorted(stopped, key=lambda process: process.create_time(), reverse=True):
        with suppress(psutil.Error):
            process.kill()


def exit_code(pid: int) -> int | None:
    """As `process_tree.exit_code`, for a process that is not our child."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:  # its parent has collected the status
        return 1
    return os.waitstatus_to_exitcode(int(fields[-1])) if fields[0] == "Z" else None


def _processes_of(root: int) -> set[psutil.Process]:
    """The members of the session that `root` leads, and their descendants."""
    found = set()
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            if os.getsid(pid) == root and (process := psutil.Process(pid)) not in found:
                found |= {process, *process.children(recursive=True)}
    return {process for process in found if process.pid != os.getpid() and not _cleans(process)}


def _cleans(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return any(name in word for word in process.cmdline() for name in _CLEANERS)
    return False
