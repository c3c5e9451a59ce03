"""What the kernel's scheduler has counted for a thread of this process."""

import threading
import time
from typing import NamedTuple

from ddp_bench.base.suppression import suppress_in_script


class SchedulerSeconds(NamedTuple):
    """How long a thread has run on a core, and how long it has waited for one."""

    running_s: float = 0.0
    queued_s: float = 0.0  # ready to run, with no core free


def scheduler_seconds(native_id: int | None = None) -> SchedulerSeconds:
    """The times of one thread, by default this one.

    They are zero if the thread has ended, or if the kernel does not count them.
    """
    path = f"/proc/self/task/{native_id or threading.get_native_id()}/schedstat"
    with suppress_in_script(OSError), open(path, "rb", buffering=0) as file:
        return SchedulerSeconds(*(int(field) / 1e9 for field in file.read().split()[:2]))
    return SchedulerSeconds()


def cpu_s_with_children() -> float:
    """The CPU time of this process's threads, and of the children that it has waited for."""
    import resource  # not on Windows, where nothing is timed

    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime
