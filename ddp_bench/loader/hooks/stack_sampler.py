"""Samples the main thread's stack from inside its process, with CPU time apart from waiting.

Two threads take part: the *sampled* one, which makes batches, and *ours*.

CPU time is sampled by a timer that counts the sampled thread's own CPU time. Its signal handler
runs in that thread, and charges the line that it interrupted. A wall-clock timer would not do,
since its signal makes system calls fail. Python runs a handler only once a call into C has
returned, when the stack may have moved on. So a second timer wakes our thread at the same moments:
if that call has released the GIL, our thread sees the stack while the call is still under way.
Whichever of the two comes first charges the time.

Waits use no CPU time, so our thread looks for them at random moments; see `waits.py`.

The sampled thread writes `running`, `since` and `is_first`. Our thread creates the wake timer and
changes the interval. Both write `times` and `_counted`, under the GIL.
"""

import _thread
import atexit
import ctypes
import gc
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
from ddp_bench.loader.hooks.waits import WaitFinder

THREAD_NAME = "ddp-stacks"  # followed by a worker's id
STUCK_S = 5.0  # a batch that takes this long is reported, again and again
_WAKE = signal.SIGRTMAX - 5  # the signal that wakes our thread
_INTERVAL_S = 0.0113  # between two samples; it is no multiple of a tick, or of a usual batch
_SLOWER_AFTER_S = (1.5, 8.0, 30.0)  # after so much sampling, each time, the rate is halved
_WAKES_IN_VAIN = 12  # after so many wakes of our thread that found nothing new to count,
_WAKES_LEFT_OUT = 8  # so many are left out
_IDLE_S = 1.0  # our thread's pause while nothing is being sampled
_LONGEST_PAUSE = 3  # in intervals: our thread pauses for one to so many between two looks
_SET_NAME = 15  # PR_SET_NAME


class StackSampler:
    """Samples the call stack of the thread that makes batches, to learn where its time goes.

    Create it on the main thread. Between `start` and `stop` it charges `times` with what that
    thread does while `since` is set. Its own thread ends with the process.

    When one batch has taken `STUCK_S`, our thread calls `on_stuck(since, frame)`, and again every
    `STUCK_S`. A caller that samples only some batches passes `unsampled_since`, which gives the
    start of a batch for which `since` was not set, so that such a batch is reported too.

    `begins_idle` says that `start` will not come soon, so our thread need hardly wake until then.
    """

    def __init__(
        self,
        worker: int | None = None,
        on_stuck: Callable[[float, FrameType], None] = lambda since, frame: None,
        interval_s: float = _INTERVAL_S,
        unsampled_since: Callable[[], float] = lambda: 0.0,
        begins_idle: bool = False,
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
        self._our_clock: int | None = None  # of our thread's CPU time, once it has started
        self._handler_timer: ThreadTimer | None = None  # None if we may not use the signal
        self._wake_timer: ThreadTimer | None = None  # None until our thread has started
        self.running = False
        self._used_at = 0.0 if begins_idle else time.monotonic()  # when it was last started
        self._sampled_s = 0.0
        self._handler = signals.OurHandler(self._count_cpu)
        if self._may_signal():
            signal.signal(signals.SAMPLING, self._handler)
            signal.siginterrupt(signals.SAMPLING, False)
            self._handler_timer = ThreadTimer(self._clock, self._thread, signals.SAMPLING)
            atexit.register(self.stop)  # Python then removes the handler, and the signal would kill
        # Unlike `threading`, this leaves the script's own list of threads as it is.
        _thread.start_new_thread(self._watch, ())

    @property
    def approximate(self) -> bool:
        """Whether only our thread samples CPU time, which biases it to where the GIL is free."""
        return self._handler_timer is None

    @property
    def _timers(self) -> list[ThreadTimer]:
        return [timer for timer in (self._handler_timer, self._wake_timer) if timer]

    def own_cpu_s(self) -> float:
        """The CPU time that our thread has used."""
        return 0.0 if self._our_clock is None else time.clock_gettime(self._our_clock)

    def start(self) -> None:
        self._check_signal()
        self.running = True
        self._used_at = time.monotonic()
        gc.callbacks.insert(0, on_collection)  # a sample is taken in whichever is called first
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
            self._handler_timer = None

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
        with _no_collection():  # on older Pythons, a collection in that call can deadlock
            return sys._current_frames()[self._ident]

    # The rest runs in our own thread.

    def _watch(self) -> None:
        """The thread's loop: it looks for a wait at random moments, and counts CPU time when
        woken."""
        signal.pthread_sigmask(signal.SIG_SETMASK, signals.script_signals() | {_WAKE})
        with suppress(Exception):
            self._our_clock = cpu_clock(threading.get_native_id(), in_ticks=False)
            ctypes.CDLL(None).prctl(_SET_NAME, self._name)
            wake_promptly()  # or it would get a core just as that thread begins to wait
            self._wake_timer = ThreadTimer(self._clock, threading.get_native_id(), _WAKE)
            if self.running:
                self._set_timers()
            waits = WaitFinder(self._thread)
            jitter = random.Random(0)
            due = 0.0
            while True:
                idle = not self.running and time.monotonic() > self._used_at + _IDLE_S
                intervals = jitter.uniform(1, _LONGEST_PAUSE)
                pause_s = _IDLE_S if idle else intervals * self._interval_ns / 1e9
                now = time.monotonic()
                due = due + pause_s if due + pause_s > now else now + pause_s
                while signal.sigtimedwait([_WAKE], max(0.0, due - time.monotonic())):
                    with suppress(Exception):  # one failed sample must not end the hang reports
                        self._on_wake()
                with suppress(Exception):
                    self._look(waits, due, pause_s)
                if not idle:
                    self._slow_down(pause_s)

    def _on_wake(self) -> None:
        """Counts CPU time, and leaves out the next wakes if they keep coming in vain.

        Where the sampled thread runs only Python, the handler is always first, and all that a wake
        does is take the GIL from it.
        """
        self._in_vain = 0 if self._count_cpu(None) or self.approximate else self._in_vain + 1
        if self._in_vain >= _WAKES_IN_VAIN and self.running and self._wake_timer:
            first_ns = (self._counted + _WAKES_LEFT_OUT) * self._interval_ns
            self._wake_timer.start(first_ns, self._interval_ns)

    def _look(self, waits: WaitFinder, due: float, pause_s: float) -> None:
        """Charges the sampled thread's site if it is waiting, and reports a batch that is stuck."""
        now = time.monotonic()
        since = self.since
        if self.running and since:
            frame = self._frame()
            site_at = frame.f_lasti
            # An idle pause is far longer, but nothing was being sampled for most of it.
            pause_s = min(pause_s, _LONGEST_PAUSE * self._interval_ns / 1e9)
            waited_s = waits.seconds(now - due, pause_s)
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
