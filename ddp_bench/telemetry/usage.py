"""What a process and its workers use."""

import contextlib
import os
import re
import resource
import socket
from pathlib import Path

import psutil

from ddp_bench.schema.loader_spec import RankInfo
from ddp_bench.schema.trace import Memory
from ddp_bench.telemetry.limits import memory_available, shm_available, usable_cores


def this_rank() -> RankInfo:
    return RankInfo(
        host=socket.gethostname(),
        node=int(os.environ.get("GROUP_RANK", 0)),
        affinity=frozenset(os.sched_getaffinity(0)),
        cores=usable_cores(),
        memory_available=memory_available(),
        shm_available=shm_available(),
        granted_cores=_parents_cores(),
    )


def _parents_cores() -> float:
    """Only where a variable is set that makes OpenMP bind a process, and so all that it forks."""
    with contextlib.suppress(OSError):
        if os.environ.keys() & {"OMP_PROC_BIND", "OMP_PLACES", "KMP_AFFINITY", "GOMP_CPU_AFFINITY"}:
            return len(os.sched_getaffinity(os.getppid()))
    return 0.0


def process_tree_cpu_s() -> float:
    """Of this process and all its descendants, ended ones included."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    total = sum(usage.ru_utime + usage.ru_stime for usage in usages)
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def host_cpu_s() -> float:
    """Of every program, on the cores that this one may use."""
    allowed = os.sched_getaffinity(0)
    return sum(
        times.user + times.nice + times.system + getattr(times, "steal", 0.0)
        for core, times in enumerate(psutil.cpu_times(percpu=True))
        if core in allowed
    )


def reset_peak_memory() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def process_tree_memory() -> Memory | None:
    """Each process's PSS at its peak: its PSS now, and what its RSS has fallen by since. That
    takes milliseconds a process, so the clock is stopped meanwhile."""
    own, *workers = (
        _memory(process.pid)
        for process in (psutil.Process(), *psutil.Process().children(recursive=True))
    )
    if not own[0]:
        return None
    return Memory(
        pss_bytes=own[0] + sum(pss for pss, _ in workers),
        worker_bytes=max((private for _, private in workers), default=0),
    )


def _memory(pid: int) -> tuple[int, int]:
    try:
        full = psutil.Process(pid).memory_full_info()
        peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    except (psutil.Error, OSError):
        return 0, 0
    fallen = max(0, int(peak[1]) * 1024 - full.rss) if peak else 0
    return full.pss + fallen, full.uss + fallen


class MemoryWatch:
    """Tells when to stop a trial, before the kernel picks a victim."""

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
