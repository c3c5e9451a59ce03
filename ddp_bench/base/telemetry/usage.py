"""The CPU time and memory that a rank and its workers use."""

import os
import re
import resource
import socket
from collections.abc import Collection
from pathlib import Path

import psutil

from ddp_bench.base.records.loader_spec import RankInfo
from ddp_bench.base.records.trace import Memory
from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.base.telemetry.limits import (
    cpu_quotas,
    memory_available,
    shm_available,
    usable_cores,
)


def this_rank() -> RankInfo:
    return RankInfo(
        host=socket.gethostname(),
        node=int(os.environ.get("GROUP_RANK") or os.environ.get("SLURM_NODEID") or 0),
        affinity=frozenset(os.sched_getaffinity(0)),
        cores=usable_cores(),
        memory_available=memory_available(),
        shm_available=shm_available(),
        granted_cores=_parents_cores(),
        quotas=cpu_quotas(),
    )


def _parents_cores() -> float:
    """The parent's cores, if a variable lets OpenMP bind this process and its workers; else 0."""
    with suppress_in_script(OSError):
        if os.environ.keys() & {"OMP_PROC_BIND", "OMP_PLACES", "KMP_AFFINITY", "GOMP_CPU_AFFINITY"}:
            return len(os.sched_getaffinity(os.getppid()))
    return 0.0


def process_tree_cpu_s() -> float:
    """The CPU time of this process and all its descendants, ended ones included."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    total = sum(usage.ru_utime + usage.ru_stime for usage in usages)
    for process in psutil.Process().children(recursive=True):
        with suppress_in_script(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def host_cpu_s() -> float:
    """The CPU time of all programs on the cores that this one may use."""
    allowed = os.sched_getaffinity(0)
    return sum(
        times.user + times.nice + times.system + getattr(times, "steal", 0.0)
        for core, times in enumerate(psutil.cpu_times(percpu=True))
        if core in allowed
    )


def other_load_warning(cores: float, place: RankInfo) -> str | None:
    """A warning, if so many cores in use by other programs would slow a rank at that place."""
    usable = len(place.affinity)
    if cores <= max(0.3, 0.1 * usable, usable - place.cores):
        return None
    return (
        f"Other programs kept {cores:.1f} of {usable} cores busy meanwhile, so the rates may be "
        "low. Measure again on a quiet machine."
    )


def reset_peak_memory() -> None:
    with suppress_in_script(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def process_tree_memory(workers: Collection[int] | None = None) -> Memory | None:
    """The PSS of this process and its descendants, each at its peak: its PSS now, plus what its RSS
    has fallen by since. That takes milliseconds a process, so call it outside the timed part.

    Given the workers' pids, it counts no other child, and this process only as it is now.
    """
    own = _memory(os.getpid(), at_peak=workers is None)
    if workers is None:
        workers = [child.pid for child in psutil.Process().children(recursive=True)]
    others = [_memory(pid) for pid in workers]
    if not own[0]:
        return None
    return Memory(
        pss_bytes=own[0] + sum(pss for pss, _ in others),
        worker_bytes=max((private for _, private in others), default=0),
    )


def _memory(pid: int, at_peak: bool = True) -> tuple[int, int]:
    """A process's PSS, and the bytes that are its alone."""
    try:
        full = psutil.Process(pid).memory_full_info()
        peak = re.search(rb"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_bytes())
    except (psutil.Error, OSError):
        return 0, 0
    fallen = max(0, int(peak[1]) * 1024 - full.rss) if peak and at_peak else 0
    return full.pss + fallen, full.uss + fallen


class MemoryWatch:
    """Says when memory or /dev/shm is nearly full, so that a trial can be stopped in time."""

    def __init__(self) -> None:
        free = memory_available()
        self._floor = min(free // 2, max(free // 20, 200 * 2**20))
        self._shm_floor = shm_available() // 50

    def alarm(self) -> str | None:
        if (free := memory_available()) < self._floor:
            return (
                f"Stopped with only {free / 1e6:.0f} MB of memory left. Use fewer workers, less "
                "prefetch or a smaller batch, or raise the job's memory limit."
            )
        if (free := shm_available()) < self._shm_floor:
            return (
                f"Stopped with only {free / 1e6:.0f} MB of /dev/shm left. Use fewer workers or "
                "less prefetch, or enlarge it (docker run --shm-size)."
            )
        return None
