"""The CPU time and memory that a rank and its workers use."""

import os
import re
import resource
import socket
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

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

# The variables with which OpenMP binds a process, and so its workers, to some of the cores.
_BINDING_VARIABLES = {"OMP_PROC_BIND", "OMP_PLACES", "KMP_AFFINITY", "GOMP_CPU_AFFINITY"}
# Other programs' load is worth a warning only above both of these.
_HARMLESS_CORES = 0.3
_HARMLESS_SHARE = 0.1
# A trial is stopped when less than this share is left of what was free when it began.
_MEMORY_FLOOR_SHARE = 0.05
_SHM_FLOOR_SHARE = 0.02
_LEAST_MEMORY_FLOOR = 200 * 2**20
_RESET_PEAK = "5"  # written to /proc/self/clear_refs, it resets the kernel's record of the peak


class _ProcessMemory(NamedTuple):
    """One process's memory, in bytes. Its PSS counts a fair share of the pages that it shares."""

    pss: int
    private: int


def this_rank() -> RankInfo:
    """Where this process runs, and the cores and memory that it may use."""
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
    """The cores that this process had before OpenMP bound it to fewer, or 0 if it was not bound.

    They are taken to be its parent's. With them we can warn that the workers are bound too.
    """
    with suppress_in_script(OSError):
        if os.environ.keys() & _BINDING_VARIABLES:
            return len(os.sched_getaffinity(os.getppid()))
    return 0.0


def process_tree_cpu_s() -> float:
    """The CPU time of this process and all its descendants, ended ones included."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    total = sum(usage.ru_utime + usage.ru_stime for usage in usages)
    for process in psutil.Process().children(recursive=True):
        with suppress_in_script(psutil.Error):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def host_cpu_s() -> float:
    """The CPU time of all programs on the cores that this one may use."""
    allowed = os.sched_getaffinity(0)
    ticks = 0
    # psutil lists the cores without their numbers, which have gaps where a core is offline.
    for line in Path("/proc/stat").read_text().splitlines():
        name, *counts = line.split()
        number = name.removeprefix("cpu")
        if number.isdecimal() and int(number) in allowed:
            user, nice, system, _idle, _iowait, _irq, _softirq, steal = map(int, counts[:8])
            ticks += user + nice + system + steal
    return ticks / os.sysconf("SC_CLK_TCK")


def other_load_warning(cores: float, place: RankInfo) -> str | None:
    """A warning if other programs, which kept `cores` busy, would have slowed a rank at `place`."""
    usable = len(place.affinity)
    beyond_our_quota = usable - place.cores  # others may use these without taking any from us
    if cores <= max(_HARMLESS_CORES, _HARMLESS_SHARE * usable, beyond_our_quota):
        return None
    return (
        f"Other programs kept {cores:.1f} of {usable} cores busy meanwhile, so the rates may be "
        "low. Measure again on a quiet machine."
    )


def reset_peak_memory() -> None:
    """Makes the kernel forget this process's peak memory so far."""
    with suppress_in_script(OSError):
        Path("/proc/self/clear_refs").write_text(_RESET_PEAK)


def process_tree_memory(workers: Collection[int] | None = None) -> Memory | None:
    """The memory of this process and its descendants, each at its peak. None if it cannot be read.

    If the pids of `workers` are given, no other child is counted, and this process is counted at
    its present size. Reading takes milliseconds for each process, so call it outside the timed
    part.
    """
    own = _memory(os.getpid(), at_peak=workers is None)
    if workers is None:
        workers = [child.pid for child in psutil.Process().children(recursive=True)]
    others = [_memory(pid) for pid in workers]
    if not own.pss:
        return None
    return Memory(
        pss_bytes=own.pss + sum(other.pss for other in others),
        worker_bytes=max((other.private for other in others), default=0),
    )


def _memory(pid: int, at_peak: bool = True) -> _ProcessMemory:
    """A process's memory, which is zero if it has ended.

    The kernel keeps a peak only of the resident size. So the peaks of the PSS and of the private
    bytes are taken to be their present sizes, plus what the resident size has fallen by.
    """
    try:
        full = psutil.Process(pid).memory_full_info()
        peak = re.search(rb"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_bytes())
    except (psutil.Error, OSError):
        return _ProcessMemory(0, 0)
    fallen = max(0, int(peak[1]) * 1024 - full.rss) if peak and at_peak else 0
    return _ProcessMemory(full.pss + fallen, full.uss + fallen)


class MemoryWatch:
    """Says when memory or /dev/shm is nearly full, so that a trial can be stopped in time."""

    def __init__(self) -> None:
        free = memory_available()
        self._floor = min(free / 2, max(_MEMORY_FLOOR_SHARE * free, _LEAST_MEMORY_FLOOR))
        self._shm_floor = _SHM_FLOOR_SHARE * shm_available()

    def alarm(self) -> str | None:
        """Why the trial must stop now, with the remedy. None while there is room."""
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
