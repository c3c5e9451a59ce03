"""Tells, from a thread of ours, whether another thread is waiting and for how long.

Our thread takes *looks* at random moments, and can meet two kinds of wait:

- A wait that has released the GIL, such as a read or a sleep. The look is then on time, and finds
  the thread asleep. It stands for the whole pause since the look before.
- A wait that holds the GIL, as in some C libraries. The look is then late, since it needed the GIL.
  Its length is worked out from the clocks: the time that passed, less the time that the thread ran
  or queued for a core.
"""

import ctypes
import os
import sys
import threading
import time
from typing import NamedTuple

from ddp_bench.base.process.thread_timer import cpu_clock
from ddp_bench.base.suppression import suppress

_PROMPT_S = 4e-4  # a later look has waited for the GIL, and so is not at a random moment
_MOST_WEIGHT = 3  # a look that found a wait with the GIL held stands for at most so many


class _Clocks(NamedTuple):
    """The clocks at one look, in seconds."""

    now: float
    its_busy_s: float  # the other thread's total time on a core or queued for one
    our_queued_s: float  # our own thread's total time queued for a core


class WaitFinder:
    """Looks at the thread with this native id. Create it and use it in the thread that looks."""

    def __init__(self, thread: int) -> None:
        self._clock = cpu_clock(thread, in_ticks=False)
        self._stat = f"/proc/self/task/{thread}/stat"
        self._its_queue = _RunQueue(thread)
        self._our_queue = _RunQueue(threading.get_native_id())
        self._last_look: _Clocks | None = None
        self._unseen_s = 0.0  # its wait by the clocks, less what the looks have found

    def forget(self) -> None:
        """Call it in place of `seconds` while nothing is sampled, so that time is left out."""
        self._last_look = None

    def seconds(self, late_s: float, pause_s: float) -> float:
        """The seconds of waiting that this look stands for; 0 if the thread is working.

        The look came `late_s` after it was due, and `pause_s` after the one before.
        """
        now = time.monotonic()
        cpu_s = time.clock_gettime(self._clock)
        look = _Clocks(now, cpu_s + self._its_queue.seconds(), self._our_queue.seconds())
        last = self._last_look or look
        self._last_look = look
        busy_s = look.its_busy_s - last.its_busy_s
        waited_s = look.now - last.now - busy_s
        # A look is late because our thread waited for a core, or else for the GIL.
        gil_wait_s = late_s - (look.our_queued_s - last.our_queued_s)

        found_s = 0.0
        if gil_wait_s < _PROMPT_S:
            has_not_run = time.clock_gettime(self._clock) == cpu_s  # since the reading above
            if has_not_run and self._is_asleep():
                found_s = pause_s
        elif gil_wait_s > max(sys.getswitchinterval() + _PROMPT_S, busy_s):
            # It kept the GIL when asked for it, and used too little CPU time to have been working.
            # Looks near the end of such waits miss them, so this one also stands for those.
            found_s = max(0.0, min(self._unseen_s + waited_s, _MOST_WEIGHT * waited_s))
        if last is not look:
            self._unseen_s += waited_s - found_s
        return found_s

    def _is_asleep(self) -> bool:
        """Whether the thread is asleep. Opening the file frees the GIL, so a wait for that ends."""
        descriptor = os.open(self._stat, os.O_RDONLY)
        try:
            return os.read(descriptor, 128).rpartition(b") ")[2][:1] != b"R"
        finally:
            os.close(descriptor)


class _RunQueue:
    """A thread's total wait for a core, read without releasing the GIL."""

    def __init__(self, thread: int) -> None:
        self._read = ctypes.PyDLL(None).pread
        self._buffer = ctypes.create_string_buffer(80)
        self._descriptor = -1
        with suppress(OSError):
            self._descriptor = os.open(f"/proc/self/task/{thread}/schedstat", os.O_RDONLY)

    def seconds(self) -> float:
        size = self._read(self._descriptor, self._buffer, ctypes.c_size_t(80), ctypes.c_long(0))
        fields = self._buffer.raw[: max(0, size)].split()
        return int(fields[1]) / 1e9 if len(fields) == 3 and fields[1].isdigit() else 0.0
