"""Lets a thread that sleeps most of the time run as soon as it wakes."""

import ctypes
import os
import platform
import struct

_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}  # the system call's number
_SCHED_ATTR = struct.Struct("IIQiI3Q")  # Linux's `struct sched_attr`
_KEEP_POLICY = 8  # SCHED_FLAG_KEEP_POLICY
_SLICE_NS = 100_000  # the shortest time slice that the kernel grants


def wake_promptly() -> None:
    """Asks for short time slices for this thread, so that it need not wait for a running one to
    stop. That takes no privilege and no more CPU time. Kernels before 6.12 ignore it."""
    nice = os.getpriority(os.PRIO_PROCESS, 0)
    attributes = _SCHED_ATTR.pack(_SCHED_ATTR.size, 0, _KEEP_POLICY, nice, 0, _SLICE_NS, 0, 0)
    if number := _SCHED_SETATTR.get(platform.machine()):
        ctypes.CDLL(None).syscall(number, 0, attributes, 0)
