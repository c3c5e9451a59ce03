"""The script's signal handlers: what they raise reaches it, and our processes do not run them."""

import contextlib
import itertools
import logging
import signal
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

Handlers = dict[int, Any]  # by signal number

_log = logging.getLogger(__name__)

_FINALIZER_ENDED_S = 0.01  # by when a finalizer will have returned

# Our own signals are real-time ones, on Linux. Schedulers, scripts and language runtimes have uses
# for all the standard ones.
SAMPLING = getattr(signal, "SIGRTMAX", 0) - 6
STACK_DUMP = getattr(signal, "SIGRTMIN", 0) + 3


class OurHandler:
    """A signal handler of our own, which runs in the middle of the script's code.

    It never interrupts itself, or a slow call would pile up until the stack overflows. None of its
    own errors reaches the script.
    """

    def __init__(self, action: Callable[[FrameType | None], object]) -> None:
        self._action = action
        self._is_running = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._is_running:
            return
        try:
            self._is_running = True
            self._action(frame)
        except RecursionError:  # the script is near the limit, so nothing more can be called
            pass
        except Exception as error:
            if raised_by_handler(error):
                raise
        finally:
            self._is_running = False


def script_handlers() -> Handlers:
    """The Python signal handlers that the script has installed."""
    handlers = {int(number): signal.getsignal(number) for number in signal.valid_signals()}
    return {
        number: handler
        for number, handler in handlers.items()
        if callable(handler) and type(handler) is not OurHandler
    }


def script_signals() -> set[int]:
    """What a thread of ours blocks, so that it takes no signal from the script's threads."""
    return set(map(int, signal.valid_signals())) - {STACK_DUMP}


def is_handled(number: int, pid: int | None = None) -> bool:
    """Whether a process, by default this one, has a handler for the signal.

    It also sees a handler that a C library has set, since it reads the kernel's mask of them.
    """
    status = Path(f"/proc/{pid or 'self'}/status").read_bytes()
    caught = int(status.partition(b"SigCgt:")[2].split()[0], 16)
    return bool(caught & (1 << (number - 1)))


def has_wakeup_descriptor() -> bool:
    """Whether the script is told of every signal that Python handles, as asyncio is."""
    descriptor = signal.set_wakeup_fd(-1)
    if descriptor != -1:
        with contextlib.suppress(OSError, ValueError):  # noqa: TID251  # it has been closed
            signal.set_wakeup_fd(descriptor)
    return descriptor != -1


def ignore_script_signals() -> None:
    """Makes a child process do nothing on the signals that the script handles.

    It installs empty handlers, since SIG_IGN would be inherited by programs that a dataset starts.
    """
    signal.set_wakeup_fd(-1)
    for number in script_handlers():
        signal.signal(number, lambda number, frame: None)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def raised_by_handler(error: BaseException) -> bool:
    """Whether the error came from one of the script's signal handlers.

    A handler is known in the traceback by its code, or by its argument: Python passes it the frame
    that it interrupted.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    functions = (getattr(handler, "func", handler) for handler in script_handlers().values())
    codes = {getattr(function, "__code__", None) for function in functions}
    if any(frame.f_code in codes for frame in frames):
        return True
    return any(_was_given(frame, caller) for caller, frame in itertools.pairwise(frames))


def _was_given(frame: FrameType, argument: object) -> bool:
    """Whether one of the frame's variables is `argument`, or holds it as `*args` would."""
    for value in frame.f_locals.values():
        if value is argument or (type(value) is tuple and any(each is argument for each in value)):
            return True
    return False


def finalize(action: Callable[[], object]) -> None:
    """Runs `action` inside a finalizer without losing an exception of the script's.

    Python drops whatever a finalizer raises. So if a signal handler raises meanwhile, as for
    Ctrl-C, we borrow SIGWINCH to raise that exception again once the finalizer has returned.
    """
    try:
        action()
    except BaseException as error:
        if isinstance(error, Exception) and not raised_by_handler(error):
            _log.debug("A finalizer failed.", exc_info=True)
            return
        pending = error

        def handler(number: int, frame: FrameType | None) -> None:
            signal.signal(signal.SIGWINCH, previous)
            raise pending

        previous = signal.signal(signal.SIGWINCH, handler)
        arguments = threading.get_ident(), signal.SIGWINCH
        threading.Timer(_FINALIZER_ENDED_S, signal.pthread_kill, arguments).start()
