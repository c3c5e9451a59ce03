"""Gives all of a job's ranks on a node one cache, which ends with the last of them.

It is a memfd, so it takes nothing of /dev/shm, and a killed job leaves no file behind.
The rank that makes it listens on an abstract socket, through which the others learn its pid.
"""

import ctypes
import os
import socket
import struct
import time
from functools import cached_property, partial
from pathlib import Path

import xxhash

from ddp_bench.base import units
from ddp_bench.base.errors import UserError
from ddp_bench.base.suppression import suppress
from ddp_bench.base.telemetry.limits import memory_available
from ddp_bench.loader.decoded.prefault import Prefaulter
from ddp_bench.loader.decoded.store import Header, format_store, read_header

_SAFE_SHARE = 0.9  # a cache may ask for at most this share of the free memory
_CREDENTIALS = struct.Struct("3i")  # a socket's peer: its pid, user and group
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


def check_size(size_bytes: int, name: str) -> None:
    """Refuses a size that cannot work. `name` is the flag or the argument, for the error."""
    if size_bytes <= 0:
        raise UserError(f"{name} must be above 0. Leave it out for no cache.")
    if size_bytes > (most := _SAFE_SHARE * memory_available()):
        raise UserError(
            f"{name} of {units.size(size_bytes)} does not fit: this job can have "
            f"{units.size(memory_available())} more of the node's memory. Ask for at most "
            f"{units.size(int(most))}, less what the training needs."
        )


class NodeCache:
    """A rank's handle on its node's cache. Ranks that give the same `job` get the same cache."""

    def __init__(self, job: str, size_bytes: int) -> None:
        self._name = f"ddp-bench-{xxhash.xxh3_64_hexdigest(f'{os.getuid()} {job}'.encode())}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._file = _new_file(self._name)
        format_store(self._file, size_bytes)
        self._prefaulter: Prefaulter | None = None  # only the rank that made the cache has one
        # The rank that binds the name keeps its file. The others open that file instead, and try
        # again if its maker is not listening yet. A rank that never succeeds keeps its own.
        for _ in range(50):
            with suppress(OSError):
                self._listener.bind(f"\0{self._name}")
                self._listener.listen(4096)
                self._prefaulter = Prefaulter(self._file)
                return
            with suppress(OSError, StopIteration):
                own = self._file
                self._file = self._join()
                os.close(own)
                break
            time.sleep(0.01)
        self._listener.close()

    @cached_property
    def setup(self) -> partial[None]:
        """A `recorder.Setup`, which has a worker or this rank itself use the cache."""
        return partial(_use, Path(f"/proc/{os.getpid()}/fd/{self._file}"))

    def header(self) -> Header:
        return read_header(self._file)

    def close(self) -> None:
        if self._prefaulter:
            self._prefaulter.stop()
        self._listener.close()
        os.close(self._file)

    def _join(self) -> int:
        """Opens the file of the rank that is listening, through /proc, and returns a descriptor."""
        with socket.socket(socket.AF_UNIX) as link:
            link.setblocking(False)
            link.connect(f"\0{self._name}")
            peer = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, user, _ = _CREDENTIALS.unpack(peer)
        if user != os.getuid():
            raise PermissionError
        files = (path for path in Path(f"/proc/{pid}/fd").iterdir() if self._name in _target(path))
        return os.open(next(files), os.O_RDWR)


def _use(path: Path) -> None:
    from ddp_bench.loader.decoded.serving import use_cache

    use_cache(path)


def _new_file(name: str) -> int:
    """Makes a file in memory. It calls libc, since conda's Python lacks `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return descriptor


def _target(link: Path) -> str:
    with suppress(OSError):
        return os.readlink(link)
    return ""
