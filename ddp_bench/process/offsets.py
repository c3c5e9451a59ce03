"""Files that a process has open for reading. A fork shares their positions with it."""

import contextlib
import fcntl
import os

import psutil


def read_positions() -> dict[tuple[int, str], int]:
    """By descriptor and path."""
    with contextlib.suppress(psutil.Error, OSError):
        files = psutil.Process().open_files()
        ours = (one for one in files if not one.path.startswith(("/proc/", "/sys/", "/dev/")))
        return {(one.fd, one.path): one.position for one in ours if one.mode in ("r", "r+")}
    return {}


def moved_since(before: dict[tuple[int, str], int]) -> str | None:
    """The name of one whose position has changed."""
    now = read_positions() if before else {}
    moved = (path for (fd, path), at in before.items() if now.get((fd, path), at) != at)
    return next(map(os.path.basename, moved), None)


def unshare_positions() -> None:
    """In a fork: opens each afresh, so that reading here does not move the parent's position."""
    for (descriptor, _), position in read_positions().items():
        with contextlib.suppress(OSError):
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                os.lseek(own, position, os.SEEK_SET)
                os.dup2(own, descriptor, os.get_inheritable(descriptor))
                os.close(own)
