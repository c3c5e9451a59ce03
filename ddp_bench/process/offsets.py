"""The positions of the files that a process can read. A fork shares them with its parent."""

import contextlib
import os
import stat
from collections.abc import Iterator

Positions = dict[tuple[int, str], int]  # by descriptor and path


def read_positions() -> Positions:
    """Of the files that are not opened for appending, as a log is."""
    return {(fd, path): at for fd, path, flags, at in _readable_files() if not flags & os.O_APPEND}


def moved_since(before: Positions) -> str | None:
    """The name of a file whose position has changed."""
    for (descriptor, path), position in before.items():
        with contextlib.suppress(OSError):
            moved = os.lseek(descriptor, 0, os.SEEK_CUR) != position
            if moved and os.readlink(f"/proc/self/fd/{descriptor}") == path:
                return os.path.basename(path)
    return None


def unshare_positions() -> None:
    """In a fork: opens each file afresh, so that reading does not move the parent's position."""
    for descriptor, _, flags, position in list(_readable_files()):
        with contextlib.suppress(OSError):
            kept = flags & (os.O_ACCMODE | os.O_APPEND | os.O_DIRECT)
            own = os.open(f"/proc/self/fd/{descriptor}", kept)
            os.lseek(own, position, os.SEEK_SET)
            os.dup2(own, descriptor, os.get_inheritable(descriptor))
            os.close(own)


def _readable_files() -> Iterator[tuple[int, str, int, int]]:
    """The descriptor, path, flags and position of each, deleted temporary files included."""
    import fcntl  # not on Windows, where nothing is forked

    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {1, 2}:
        with contextlib.suppress(OSError):
            path = os.readlink(f"/proc/self/fd/{descriptor}")
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            regular = stat.S_ISREG(os.fstat(descriptor).st_mode)
            readable = flags & os.O_ACCMODE != os.O_WRONLY
            if regular and readable and not path.startswith(("/proc/", "/sys/")):
                yield descriptor, path, flags, os.lseek(descriptor, 0, os.SEEK_CUR)
