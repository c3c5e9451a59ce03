"""Samples the main thread's stack from inside its process, with CPU time apart from waiting.

A thread that reads another's stack sees it only where it lets go of the GIL, and a wall-clock
signal makes system calls fail. So work is sampled by a timer of the thread's own CPU time, whose
handler runs in that thread, and only waits are sampled by a thread of ours. The timer also wakes
our thread, which sees the line first if that line is in C and has released the GIL.
"""

import _thread
import atexit
import ctypes
import gc
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from ddp_bench.base import signals
from ddp_bench.base.process.thread_timer import ThreadTimer, cpu_clock, never_interrupts_calls
from ddp_bench.base.process.time_slices import wake_promptly
from ddp_bench.base.records.stacks import DECODING, READING, StackTimes
from ddp_bench.base.suppression import suppress
from ddp_bench.loader.hooks.cacheable import cacheable_decode
from ddp_bench.loader.hooks.sites import (
    on_collection,
    outside_our_handler,
    site_of,
)

THREAD_NAME = "ddp-stacks"  # followed by a worker's id
STUCK_S = 5.0  # a batch that takes this long is reported, again and again
_WAKE = signal.SIGRTMAX - 5  # the signal that wakes our thread
_INTERVAL_S = 0.0113  # between two samples; it is no multiple of a tick, or of a usual batch
_SLOWER_AFTER_S = (1.5, 8.0, 30.0)  # after so much sampling, each time, the rate is halved
_WAKES_IN_VAIN = 12  # after so many wakes of our thread that found nothing new to count,
_WAKES_LEFT_OUT = 8  # so many are left out
_IDLE_S = 1.0  # our thread's pause while nothing is being sampled
_PROMPT_S = 4e-4  # a later look has waited for the GIL, and so is not at a random moment
_MOST_WEIGHT = 3  # a look that found a wait with the GIL held stands for at most so many
_SET_NAME = 15  # PR_SET_NAME


class StackSampler:
    """Samples the call stack of the thread that makes batches, to learn where its time goes.

    Create it on the main thread. Between `start` and `stop` it charges `times` with what that
    thread does while `since` is set. Its own thread ends with the process.

    `on_stuck(since, frame)` is called from that thread, every few seconds that `since` stays.
    `unsampled_since()` stands in for `since` there, for a batch that is begun without setting it.
    """

    def __init__(
        self,
        worker: int | None = None,
        on_stuck: Callable[[float, FrameType], None] = lambda since, frame: None,
        interval_s: float = _INTERVAL_S,
        unsampled_since: Callable[[], float] = lambda: 0.0,
    ) -> None:
        self._unsampled_since = unsampled_since
        self.times = StackTimes()
        self.since = 0.0  # the time.monotonic() at which the present batch was begun, or 0
        self.is_first = False  # the batch is a process's first
        self._name = f"{THREAD_NAME}{'' if worker is None else worker}".encode()
        self._on_stuck = on_stuck
        self._stuck_at = 0.0
        self._interval_ns = int(interval_s * 1e9)
        self._counted = 0  # the intervals of CPU time that have been charged
        self._ident = threading.get_ident()
        self._thread = threading.get_native_id()
        self._clock = cpu_clock(self._thread, in_ticks=True)
        self._in_vain = 0
        self._timers: list[ThreadTimer] = []  # the handler's, if there is one, and then _WAKE's
        self.running = False
        self._used_at = time.monotonic()
        self._sampled_s = 0.0
        self._handler = signals.OurHandler(self._count_cpu)
        if self._may_signal():
            signal.signal(signals.SAMPLING, self._handler)
            signal.siginterrupt(signals.SAMPLING, False)
            self._timers.append(ThreadTimer(self._clock, self._thread, signals.SAMPLING))
            atexit.register(self.stop)  # Python then removes the handler, and the signal would kill
        self.approximate = not self._timers
        # Unlike `threading`, this leaves the script's own list of threads as it is.
        _thread.start_new_thread(self._watch, ())

    def start(self) -> None:
        self._check_signal()
        self.running = True
        self._used_at = time.monotonic()
        gc.callbacks.append(on_collection)
        self._set_timers()

    def stop(self) -> None:
        self.running = False
        for timer in self._timers:
            timer.stop()
        while on_collection in gc.callbacks:
            gc.callbacks.remove(on_collection)

    def _check_signal(self) -> None:
        """Gives our signal up, if the script has set a handler for it since."""
        if not self.approximate and signal.getsignal(signals.SAMPLING) is not self._handler:
            self.approximate = True
            del self._timers[0]

    def _may_signal(self) -> bool:
        """Whether our signal is free to use, and can disturb nothing in the script."""
        handler = signal.getsignal(signals.SAMPLING)
        is_unused = handler is signal.SIG_DFL and not signals.is_handled(signals.SAMPLING)
        free = is_unused or isinstance(handler, signals.OurHandler)
        return free and never_interrupts_calls() and not signals.has_wakeup_descriptor()

    def _set_timers(self) -> None:
        self._counted = time.clock_gettime_ns(self._clock) // self._interval_ns
        for timer in self._timers:
            timer.start((self._counted + 1) * self._interval_ns, self._interval_ns)

    def _count_cpu(self, frame: FrameType | None) -> bool:
        """Charges the CPU time since the last sample, and returns whether there was any.

        A long call into C is sampled once, and is worth all the intervals that it took.
        """
        now = time.clock_gettime_ns(self._clock) // self._interval_ns
        intervals = now - self._counted
        self._counted = now
        if intervals > 0 and self.running and self.since:
            self._charge(frame or self._frame(), intervals * self._interval_ns / 1e9, waited=False)
        return intervals > 0

    def _charge(self, frame: FrameType, seconds: float, waited: bool) -> None:
        """Adds the seconds to the site that the stack is at, as waiting or as CPU time."""
        frame = outside_our_handler(frame)
        site = site_of(frame)
        if not site:
            return
        if waited and site.name == DECODING:
            site = site._replace(name=READING)
        elif site.name == DECODING and not self.is_first and (found := cacheable_decode(frame)):
            self.times.decodes.note(seconds, found)
        if self.is_first and site.part in ("dataset", "collate"):
            site = site._replace(part="start")
        by_site = self.times.wait_s if waited else self.times.cpu_s
        by_site[site] += seconds
        self.times.approximate = self.approximate

    def _frame(self) -> FrameType:
        with _no_collection():  # before Python 3.11.9, one in there could deadlock
            return sys._current_frames()[self._ident]

    # The rest runs in our own thread.

    def _watch(self) -> None:
        """The thread's loop: it looks for a wait at random moments, and counts CPU time when
        woken."""
        signal.pthread_sigmask(signal.SIG_SETMASK, signals.script_signals() | {_WAKE})
        with suppress(Exception):
            ctypes.CDLL(None).prctl(_SET_NAME, self._name)
            wake_promptly()  # or it would get a core just as that thread begins to wait
            self._timers.append(ThreadTimer(self._clock, threading.get_native_id(), _WAKE))
            if self.running:
                self._set_timers()
            waits = _Waits(self._thread)
            jitter = random.Random(0)
            due = 0.0
            while True:
                idle = not self.running and time.monotonic() > self._used_at + _IDLE_S
                pause_s = _IDLE_S if idle else self._interval_ns / 1e9 * jitter.uniform(1, 3)
                now = time.monotonic()
                due = due + pause_s if due + pause_s > now else now + pause_s
                while signal.sigtimedwait([_WAKE], max(0.0, due - time.monotonic())):
                    self._on_wake()
                with suppress(Exception):  # the next look may work, and may find a hang
                    self._look(waits, due, pause_s)
                if not idle:
                    self._slow_down(pause_s)

    def _on_wake(self) -> None:
        """Counts CPU time, and leaves out the next wakes if they keep coming in vain.

        Where the sampled thread runs only Python, the handler is always first, and all that a wake
        does is take the GIL from it.
        """
        self._in_vain = 0 if self._count_cpu(None) or self.approximate else self._in_vain + 1
        if self._in_vain >= _WAKES_IN_VAIN and self.running:
            first_ns = (self._counted + _WAKES_LEFT_OUT) * self._interval_ns
            self._timers[-1].start(first_ns, self._interval_ns)

    def _look(self, waits: "_Waits", due: float, pause_s: float) -> None:
        """Charges the sampled thread's site if it is waiting, and reports a batch that is stuck."""
        now = time.monotonic()
        since = self.since
        if self.running and since:
            frame = self._frame()
            site_at = frame.f_lasti
            waited_s = waits.seconds(now - due, min(pause_s, 3 * self._interval_ns / 1e9))
            if waited_s and frame.f_lasti == site_at:
                self._charge(frame, waited_s, waited=True)
        else:
            waits.forget()
        since = since or self._unsampled_since()
        if since and now > max(since, self._stuck_at) + STUCK_S:
            self._stuck_at = now
            self._on_stuck(since, self._frame())

    def _slow_down(self, pause_s: float) -> None:
        """Halves the sampling rate each time that the time sampled passes a mark."""
        self._sampled_s += pause_s
        if any(self._sampled_s - pause_s < mark_s <= self._sampled_s for mark_s in _SLOWER_AFTER_S):
            self._counted = sys.maxsize  # so that no count is made across the change
            self._interval_ns *= 2
            if self.running:
                self._set_timers()


class _Waits:
    """Says for how long a look at another thread has found it waiting."""

    def __init__(self, thread: int) -> None:
        self._clock = cpu_clock(thread, in_ticks=False)
        self._stat = f"/proc/self/task/{thread}/stat"
        self._its_queue = _RunQueue(thread)
        self._our_queue = _RunQueue(threading.get_native_id())
        # At the last look: the time, its time on or waiting for a core, and our wait for one.
        self._before: tuple[float, float, float] | None = None
        self._unseen_s = 0.0  # its wait by the clocks, less what the looks have found

    def forget(self) -> None:
        self._before = None

    def seconds(self, late_s: float, pause_s: float) -> float:
        """The seconds of waiting that this look stands for; 0 if the thread is working.

        The look came `late_s` after it was due, and `pause_s` after the one before.
        """
        now = time.monotonic()
        cpu_s = time.clock_gettime(self._clock)
        busy_s = cpu_s + self._its_queue.seconds()
        queued_s = self._our_queue.seconds()
        before = self._before
        self._before = (now, busy_s, queued_s)
        late_s -= queued_s - before[2] if before else 0.0  # what is left was a wait for the GIL
        waited_s = now - before[0] - (busy_s - before[1]) if before else 0.0
        found_s = 0.0
        if late_s < _PROMPT_S:
            if time.clock_gettime(self._clock) == cpu_s and self._is_asleep():
                found_s = pause_s
        elif before and late_s > max(sys.getswitchinterval() + _PROMPT_S, busy_s - before[1]):
            # It kept the GIL when asked for it, and used too little CPU time to have been working.
            # A look near the end of such a wait cannot tell, so this one stands for those too.
            found_s = max(0.0, min(self._unseen_s + waited_s, _MOST_WEIGHT * waited_s))
        if before:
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


@contextmanager
def _no_collection() -> Iterator[None]:
    """Pauses garbage collection, on the Pythons where that is needed."""
    pauses = sys.version_info < (3, 12) and gc.isenabled()
    if pauses:
        gc.disable()
    try:
        yield
    finally:
        if pauses:
            gc.enable()
