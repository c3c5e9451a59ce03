"""The cores and memory that this job may really use, which a node's own figures overstate."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from ddp_bench.base.process.launchers import slurm_tasks_on_node
from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.base.telemetry import cgroups

_SHM = Path("/dev/shm")
# The lines of `memory.stat` that count the page cache.
_RECLAIMABLE = re.compile(r"^(total_)?(?:in)?active_file (\d+)$", re.MULTILINE)


def usable_cores() -> float:
    """The least of affinity, the cgroups' quotas and Slurm's allocation."""
    bound = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return float(min([bound or 1, *(cores for _, cores in cpu_quotas())]))


def cpu_quotas() -> tuple[tuple[str, float], ...]:
    """The limits on CPU time that bind this process.

    Each is a pair: an id, which all of the node's processes under that limit have in common, and
    the cores that it allows them together.
    """
    quotas = {"slurm": _slurm_cores()} | {
        f"cgroup {folder.stat().st_ino}": cores  # containers see one group under several paths
        for folder in cgroups.folders("cpu")
        if (cores := _quota_cores(folder))
    }
    return tuple((name, float(cores)) for name, cores in quotas.items() if cores)


def memory_limit() -> int:
    """Bytes: the least of RAM, the cgroups' limits and Slurm's allocation."""
    total = psutil.virtual_memory().total
    return min(total, _slurm_bytes() or total, *(limit for _, limit in _memory_limits(total)))


def memory_available() -> int:
    """Bytes that can still be taken. The page cache counts as free, since the kernel drops it."""
    host = psutil.virtual_memory()
    left = [limit - _used_bytes(folder) for folder, limit in _memory_limits(host.total)]
    return max(0, min(host.available, _slurm_bytes() or host.total, *left))


def shm_size() -> int:
    """Bytes in /dev/shm, through which workers hand over their batches."""
    return shutil.disk_usage(_SHM).total if _SHM.is_dir() else memory_limit()


def shm_available() -> int:
    """The bytes that are free in /dev/shm."""
    with suppress_in_script(OSError):
        return shutil.disk_usage(_SHM).free
    return memory_available()


def shm_spare() -> int:
    """The bytes of /dev/shm that we may add to a running job's use.

    Half of /dev/shm, and at least 1 GiB, stays free for the job's other loaders. So nothing is
    spare in Docker's default 64 MB.
    """
    with suppress_in_script(OSError):
        usage = shutil.disk_usage(_SHM)
        return max(0, usage.free - max(usage.total // 2, 2**30))
    return 0


def _quota_cores(folder: Path) -> float | None:
    """The cores that a cgroup's CPU quota amounts to, or None if it has no quota."""
    both = cgroups.read(folder / "cpu.max") or " ".join(
        cgroups.read(folder / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    )
    match both.split():
        case [quota, period] if quota.isdigit():
            return int(quota) / int(period)
    return None


def _memory_limits(total_bytes: int) -> Iterator[tuple[Path, int]]:
    """Each cgroup's memory limit that is below `total_bytes`, with the group's folder.

    `memory.high` counts too: above it a job is not killed, but it is throttled almost to a stop.
    """
    for folder in cgroups.folders("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limit = cgroups.number(folder / name)
            if limit is not None and limit < total_bytes:
                yield folder, limit


def _used_bytes(folder: Path) -> int:
    """The memory that a cgroup uses, without the page cache."""
    used = cgroups.number(folder / "memory.current", folder / "memory.usage_in_bytes") or 0
    cached = _RECLAIMABLE.findall(cgroups.read(folder / "memory.stat"))
    # Version 1 lists each figure twice: for the group alone, and as total_* with its children.
    totals = [size for prefix, size in cached if prefix] or [size for _, size in cached]
    return max(0, used - sum(map(int, totals)))


def _slurm_cores() -> int | None:
    """The cores that Slurm has allotted to all of the job's tasks on this node, if it says."""
    tasks = slurm_tasks_on_node() or 1
    allowed = [_slurm("CPUS_ON_NODE"), _slurm("CPUS_PER_TASK") * tasks]
    return min(filter(None, allowed), default=None)


def _slurm_bytes() -> int:
    """The memory that Slurm has allotted on this node. It is 0 if there is no limit."""
    cores = _slurm("CPUS_ON_NODE") or _slurm("CPUS_PER_TASK")
    return (_slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * cores) * 2**20


def _slurm(name: str) -> int:
    """The number that one of Slurm's variables starts with, or 0 if the variable is not set."""
    found = re.match(r"\d+", os.environ.get(f"SLURM_{name}", ""))
    return int(found[0]) if found else 0
