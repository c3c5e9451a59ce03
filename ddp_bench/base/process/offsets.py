"""Finds out whether reading a dataset moves the position of a file that was already open.

A fork shares its open files' positions with its parent, so workers that read such a file would move
each other's place in it.
"""

import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from ddp_bench.base.suppression import suppress_in_script

# The position and size of each open file, by its descriptor and path.
Positions = dict[tuple[int, str], tuple[int, int]]


class _OpenFile(NamedTuple):
    """A regular file that this process has open for reading."""

    descriptor: int
    path: str
    flags: int
    position: int
    size: int


def read_positions() -> Positions:
    """Where each readable file of this process stands now."""
    return {(file.descriptor, file.path): (file.position, file.size) for file in _readable_files()}


def moved_since(before: Positions) -> str | None:
    """The name of a file whose position has changed. One that has grown is a log, and left out."""
    for (descriptor, path), (position, size) in before.items():
        with suppress_in_script(OSError):
            same = os.readlink(f"/proc/self/fd/{descriptor}") == path
            same = same and os.fstat(descriptor).st_size == size
            if same and os.lseek(descriptor, 0, os.SEEK_CUR) != position:
                return os.path.basename(path)
    return None


def unshare_positions() -> None:
    """In a fork: opens each file afresh, so that reading does not move the parent's position."""
    for file in list(_readable_files()):
        with suppress_in_script(OSError):
            flags = file.flags & (os.O_ACCMODE | os.O_APPEND | os.O_DIRECT)
            own = os.open(f"/proc/self/fd/{file.descriptor}", flags)
            os.lseek(own, file.position, os.SEEK_SET)
            os.dup2(own, file.descriptor, os.get_inheritable(file.descriptor))
            os.close(own)


def _readable_files() -> Iterator[_OpenFile]:
    """The files that are open for reading, deleted ones too, apart from stdout and stderr."""
    import fcntl  # not on Windows, where nothing is forked

    output = {os.path.realpath(f"/proc/self/fd/{descriptor}") for descriptor in (1, 2)}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress_in_script(OSError):
            path = os.readlink(f"/proc/self/fd/{descriptor}")
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            status = os.fstat(descriptor)
            readable = stat.S_ISREG(status.st_mode) and flags & os.O_ACCMODE != os.O_WRONLY
            if readable and path not in output and not path.startswith(("/proc/", "/sys/")):
                position = os.lseek(descriptor, 0, os.SEEK_CUR)
                yield _OpenFile(descriptor, path, flags, position, status.st_size)
