"""The positions of the files that a process can read. A fork shares them with its parent."""

import os
import stat
from collections.abc import Iterator

from ddp_bench.base.suppression import suppress_in_script

Positions = dict[tuple[int, str], tuple[int, int]]  # position and size, by descriptor and path


def read_positions() -> Positions:
    return {(fd, path): place for fd, path, _, place in _readable_files()}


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
    for descriptor, _, flags, (position, _) in list(_readable_files()):
        with suppress_in_script(OSError):
            kept = flags & (os.O_ACCMODE | os.O_APPEND | os.O_DIRECT)
            own = os.open(f"/proc/self/fd/{descriptor}", kept)
            os.lseek(own, position, os.SEEK_SET)
            os.dup2(own, descriptor, os.get_inheritable(descriptor))
            os.close(own)


def _readable_files() -> Iterator[tuple[int, str, int, tuple[int, int]]]:
    """The descriptor, path, flags, position and size of each, deleted temporary files too."""
    import fcntl  # not on Windows, where nothing is forked

    output = {os.path.realpath(f"/proc/self/fd/{descriptor}") for descriptor in (1, 2)}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress_in_script(OSError):
            path = os.readlink(f"/proc/self/fd/{descriptor}")
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            status = os.fstat(descriptor)
            readable = stat.S_ISREG(status.st_mode) and flags & os.O_ACCMODE != os.O_WRONLY
            if readable and path not in output and not path.startswith(("/proc/", "/sys/")):
                yield (
                    descriptor,
                    path,
                    flags,
                    (os.lseek(descriptor, 0, os.SEEK_CUR), status.st_size),
                )
