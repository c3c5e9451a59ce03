"""Ending a child process with its workers, also when its parent is killed."""

import ctypes
import fcntl
import os
import signal
import threading
import time
from pathlib import Path
from typing import Any

from ddp_bench.base import _compat
from ddp_bench.base.suppression import suppress

_SET_PARENT_DEATH_SIGNAL = 1  # Linux's PR_SET_PDEATHSIG
_SOCKET_FOLDER_BYTES = 90  # a socket's whole path must be under 108, and its name takes 18


def die_with(lifeline: int) -> None:
    """Makes this process the leader of a process group that dies with its parent.

    `lifeline` is the reading end of a pipe whose other end only the parent holds, so that even
    `kill -9` of the parent closes it. The kernel then sends SIGKILL to the group, which works even
    if this process hangs with the GIL held. The parent closes its end with `close_lifeline`.
    """
    if not _compat.has_resource_tracker():  # the parent's tracker would outlive the group
        _compat.set_semaphore_prefix(_semaphore_prefix(lifeline))
    with suppress(PermissionError):
        os.setpgid(0, 0)
    os.set_inheritable(lifeline, False)
    with suppress(OSError):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)

    def wait() -> None:  # for a parent that is already gone, and for sandboxes without O_ASYNC
        with suppress(OSError):
            os.read(lifeline, 1)
            os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=wait, daemon=True).start()
    with suppress(OSError):  # if memory runs out, take us and not the user's job
        Path("/proc/self/oom_score_adj").write_text("1000")


def close_lifeline(lifeline: int) -> None:
    """Closes the parent's end of a killed child's lifeline, and removes the child's semaphores.

    Workers that start by `spawn` or `forkserver` need semaphores with names in /dev/shm. The
    resource tracker that would remove them is killed with the child's process group.
    """
    for path in Path("/dev/shm").glob(f"sem.{_semaphore_prefix(lifeline)}-*"):
        path.unlink(missing_ok=True)
    os.close(lifeline)


def _semaphore_prefix(lifeline: int) -> str:
    """A name that both ends of the pipe know. Unlike a pid, it is unique across containers."""
    return f"ddp-bench-{os.fstat(lifeline).st_ino}"


def die_with_parent() -> None:
    """The kernel kills this process when the thread that started it ends."""
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


class KillForksOnExit:
    """Until it is closed, each process that this one forks dies when this one does.

    It is for a rank of `torchrun`, whose process group is not ours to end. A DataLoader worker
    checks for its parent's death by itself, but not while it hangs in a read.
    """

    def __init__(self) -> None:
        self._prctl: Any = ctypes.CDLL(None).prctl
        os.register_at_fork(after_in_child=self._in_child)

    def _in_child(self) -> None:
        if self._prctl:
            self._prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
            self.close()  # what a worker forks is left to the dataset

    def close(self) -> None:
        self._prctl = None


def keep_temporaries_in(folder: Path) -> None:
    """Has this process and its workers keep their sockets in a folder that the caller removes.

    Otherwise each makes a temporary folder of its own, which stays if the process is killed.
    """
    if len(os.fsencode(folder)) < _SOCKET_FOLDER_BYTES:
        _compat.set_multiprocessing_tempdir(folder)


def exit_code(pid: int) -> int | None:
    """A child's exit code, or None while it runs. A negative code is the signal that ended it.

    The child is left unreaped, so that its id cannot pass to another process before `reap`.
    """
    try:
        found = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return 0
    if found is None:
        return None
    return found.si_status if found.si_code == os.CLD_EXITED else -found.si_status


def kill(pid: int) -> None:
    """Kills an unreaped child of ours and its process group."""
    for send in (os.kill, os.killpg):
        with suppress(ProcessLookupError, PermissionError):
            send(pid, signal.SIGKILL)


def reap(pid: int, patience_s: float = 2.0) -> None:
    """Waits for a killed child, but not for one that is stuck on a dead network mount."""
    deadline = time.monotonic() + patience_s
    with suppress(ChildProcessError):
        while not os.waitpid(pid, os.WNOHANG)[0] and time.monotonic() < deadline:
            time.sleep(0.002)
