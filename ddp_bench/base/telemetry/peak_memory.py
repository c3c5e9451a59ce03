"""The most memory that a worker has needed for itself, as the kernel has recorded it."""

import mmap
import os
import resource
from pathlib import Path

from ddp_bench.base.suppression import suppress

_NOTABLE_BYTES = 2**25  # touching this much memory takes a worker longer than reading its peak


class OwnPeak:
    """Reads the peak memory of the worker that it is in, whenever that can have grown notably.

    A reading costs about 8 ms, which adds up where many workers start again in every short epoch.
    `is_known` says that an earlier worker of the same loader has been measured. This one is then
    read only once it has grown.
    """

    def __init__(self, is_known: bool) -> None:
        self._touched_at_reading = _touched_bytes() if is_known else None

    def read(self) -> int:
        """The peak, as `peak_private_bytes` gives it, or 0 if it was not worth reading."""
        touched = _touched_bytes()
        before = self._touched_at_reading
        if before is not None and touched < before + _NOTABLE_BYTES:
            return 0
        self._touched_at_reading = touched
        return peak_private_bytes(os.getpid()) or 0


def peak_private_bytes(pid: int) -> int | None:
    """The peak of a process's memory, less what it shares with others. None if it has ended.

    A worker may decode a large clip and free it between any two looks, so its present size says
    little. The kernel keeps the peak of the resident size, which includes the pages that a fork
    shares with its parent. Those are taken off at their present size.

    The kernel walks the process's page tables for this, which takes milliseconds.
    """
    with suppress(OSError, KeyError):  # a process that has ended has no such lines
        peak = _sizes(pid, "status")["VmHWM"]
        now = _sizes(pid, "smaps_rollup")
        private = now["Private_Clean"] + now["Private_Dirty"]
        return private + max(0, peak - now["Rss"])
    return None


def _touched_bytes() -> int:
    """A cheap count that grows at least as much as this process's peak of private memory does.

    Page faults show the pages that a fork copies from its parent, which leave the resident size as
    it is. The resident size shows huge pages, which take only one fault each.
    """
    faulted = resource.getrusage(resource.RUSAGE_SELF).ru_minflt * mmap.PAGESIZE
    with suppress(OSError, KeyError):
        sizes = _sizes(os.getpid(), "status")
        return faulted + sizes["VmHWM"] - sizes["RssFile"]
    return faulted


def _sizes(pid: int, file: str) -> dict[str, int]:
    """The lines such as `VmHWM: 120 kB` of one of the process's files in /proc, in bytes."""
    lines = map(bytes.split, Path(f"/proc/{pid}/{file}").read_bytes().splitlines())
    return {
        words[0].decode().rstrip(":"): int(words[1]) * 1024
        for words in lines
        if len(words) == 3 and words[2] == b"kB"
    }
