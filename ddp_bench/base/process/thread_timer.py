"""POSIX timers that count one thread's CPU time, and signal one thread.

A process may have any number of them, so they take none of the script's `alarm` or `setitimer`.
"""

import ctypes
import functools
import os
import platform
import re
from typing import Any

_SIGEV_THREAD_ID = 4
_TIMER_ABSTIME = 1
# The bits of a CPU clock's id, below the inverted id of its thread.
_CLOCK_OF_ONE_THREAD = 4
_CLOCK_IN_TICKS = 0
_CLOCK_EXACT = 2
# From these kernels on, a CPU timer fires only as its thread returns to user space.
_SAFE_FROM = {"x86_64": (5, 10), "aarch64": (5, 16)}


class _Event(ctypes.Structure):
    """Linux's `struct sigevent`, which names the signal and the thread that gets it."""

    _fields_ = [
        ("value", ctypes.c_void_p),
        ("number", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("thread", ctypes.c_int),
        ("padding", ctypes.c_int * 11),
    ]


def kernel_version() -> tuple[int, ...]:
    """Linux's major and minor version, such as (6, 12)."""
    return tuple(map(int, re.findall(r"\d+", platform.release())[:2]))


def never_interrupts_calls() -> bool:
    """Whether a thread's CPU timer can signal that thread without making a system call fail."""
    safe_from = _SAFE_FROM.get(platform.machine())
    return safe_from is not None and kernel_version() >= safe_from


def cpu_clock(thread: int, in_ticks: bool) -> int:
    """The id of a thread's CPU clock, as `pthread_getcpuclockid` would build it.

    Timers fire at the scheduler's ticks, so only the clock that counts `in_ticks` says exactly how
    many have fired.
    """
    return (~thread << 3) | _CLOCK_OF_ONE_THREAD | (_CLOCK_IN_TICKS if in_ticks else _CLOCK_EXACT)


class ThreadTimer:
    """Sends signal `number` to `thread`, each time that `clock` passes a multiple of the interval.
    A fork does not inherit it."""

    def __init__(self, clock: int, thread: int, number: int) -> None:
        self._id = ctypes.c_void_p()
        self._setting = (ctypes.c_long * 4)()  # Linux's `struct itimerspec`
        event = _Event(None, number, _SIGEV_THREAD_ID, thread)
        if _library().timer_create(clock, ctypes.byref(event), ctypes.byref(self._id)):
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code))

    def start(self, first_ns: int, interval_ns: int) -> None:
        """Fires when the clock reads `first_ns`, and every `interval_ns` from then on."""
        self._setting[:] = [*divmod(interval_ns, 10**9), *divmod(first_ns, 10**9)]
        _library().timer_settime(self._id, _TIMER_ABSTIME, self._setting, None)

    def stop(self) -> None:
        self.start(0, 0)


@functools.cache
def _library() -> Any:
    return ctypes.PyDLL("librt.so.1", use_errno=True)
