"""Has the kernel make the cache's next pages ready, before a worker needs to write to them.

A page that was never used must first be found and cleared, which can take longer than decoding what
goes into it. This moves that work to a thread, and so to a spare core if there is one. The thread
changes no byte of the cache, and takes none of its locks.
"""

import _thread
import ctypes
import mmap
import signal
import threading

from ddp_bench.base import signals
from ddp_bench.base.suppression import suppress
from ddp_bench.loader.decoded.store import read_header

_AHEAD_BYTES = 2**26  # the most that is kept ready, and never more than the cache already holds
_STEP_BYTES = 2**18  # small, since the process can map no other memory during a step
_SHORTEST_PAUSE_S = 0.02
_LONGEST_PAUSE_S = 2.0  # the pause doubles up to this while the cache does not grow

_LIBC = ctypes.CDLL(None)
_LIBC.mmap.restype = ctypes.c_ssize_t
_LIBC.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_LIBC.munmap.argtypes = [ctypes.c_ssize_t, ctypes.c_size_t]


class Prefaulter:
    """A thread that stays ahead of the cache's end, until the cache is full or `stop` is called."""

    def __init__(self, descriptor: int) -> None:
        self._file = descriptor
        self._ready_bytes = 0
        self._stopped = threading.Event()
        # Unlike `threading`, this leaves the script's own list of threads as it is.
        _thread.start_new_thread(self._work, ())

    def stop(self) -> None:
        self._stopped.set()

    def _work(self) -> None:
        """The thread's loop: sleeps, reads how full the cache is, and touches the pages ahead."""
        signal.pthread_sigmask(signal.SIG_SETMASK, signals.script_signals())
        pause_s = _SHORTEST_PAUSE_S
        with suppress(Exception):  # the workers then fault the pages in themselves
            while not self._stopped.wait(pause_s) and not (header := read_header(self._file)).full:
                used = header.used_bytes
                wanted = min(used + min(used, _AHEAD_BYTES), header.size_bytes)
                self._ready_bytes = max(self._ready_bytes, used - used % _STEP_BYTES)
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
                while self._ready_bytes + _STEP_BYTES <= wanted and not self._stopped.is_set():
                    self._step()
                    pause_s = _SHORTEST_PAUSE_S

    def _step(self) -> None:
        """Makes the next pages ready, by mapping them for a moment.

        It calls libc, since Python's `mmap` would close a copy of the descriptor, and so release
        the cache's lock.
        """
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        at = _LIBC.mmap(None, _STEP_BYTES, mmap.PROT_READ, flags, self._file, self._ready_bytes)
        if at == -1:
            raise OSError("the cache cannot be mapped")
        _LIBC.munmap(at, _STEP_BYTES)
        self._ready_bytes += _STEP_BYTES
