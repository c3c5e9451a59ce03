"""Tells a process that waits for a lock from one that waits for storage, on Linux."""

import os
import platform
from pathlib import Path

from ddp_bench.base.suppression import suppress_in_script

# The numbers of two system calls on this machine: futex, and rt_sigtimedwait.
_FUTEX = {"x86_64": "202", "aarch64": "98", "ppc64le": "221"}.get(platform.machine())
_SIGNAL_WAIT = {"x86_64": "128", "aarch64": "137", "ppc64le": "176"}.get(platform.machine())
_FUTEX_PRIVATE = 128  # the flag of a lock that no other process can see


def waits_for_own_threads(pid: int, ignore: int | None = None, timed: bool = False) -> bool:
    """Whether every thread waits on a lock that only another of its threads could release.

    `ignore` is the id of a thread to leave out. With `timed`, waits that have a timeout count too.
    """
    with suppress_in_script(OSError):  # it has ended, or the kernel does not say
        threads = [name for name in os.listdir(f"/proc/{pid}/task") if int(name) != ignore]
        # Each line is the number of the thread's system call, and its arguments. A futex's second
        # is its operation, and its fourth its timeout.
        calls = [Path(f"/proc/{pid}/task/{name}/syscall").read_text().split() for name in threads]
        return all(
            call[0] == _FUTEX
            and int(call[2], 16) & _FUTEX_PRIVATE
            and (timed or not int(call[4], 16))
            for call in calls
            if call[0] != _SIGNAL_WAIT  # as the stack sampler's thread does
        )
    return False
