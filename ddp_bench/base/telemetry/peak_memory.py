"""The most memory that a worker has needed for itself, as the kernel has recorded it."""

from pathlib import Path

from ddp_bench.base.suppression import suppress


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


def _sizes(pid: int, file: str) -> dict[str, int]:
    """The lines such as `VmHWM: 120 kB` of one of the process's files in /proc, in bytes."""
    lines = map(bytes.split, Path(f"/proc/{pid}/{file}").read_bytes().splitlines())
    return {
        words[0].decode().rstrip(":"): int(words[1]) * 1024
        for words in lines
        if len(words) == 3 and words[2] == b"kB"
    }
