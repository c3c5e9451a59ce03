"""A rank's fork server. From Python 3.14, workers start from one by default.

A training script's server imports the script, and so its workers start with all their modules
loaded. Our own ranks have no script, and each worker would spend seconds on importing torch.
"""

import inspect
import os
import signal
import threading
from collections.abc import Callable, Iterable
from multiprocessing import forkserver

from ddp_bench.base.suppression import suppress


def preload_modules_of(objects: Iterable[object]) -> None:
    """Has the server import what it takes to unpickle them, unless it is already running."""
    modules = {
        each.__module__ if inspect.isfunction(each) else type(each).__module__ for each in objects
    }
    names = sorted(name for name in modules if isinstance(name, str))
    forkserver.set_forkserver_preload(["__main__", f"{__package__}.in_fork_server", *names])


def start(meanwhile: Callable[[], None]) -> None:
    """Starts the server and waits for its imports, which a job pays for once and not in each
    epoch. `meanwhile` is called a few times a second, and may raise."""
    forkserver.ensure_running()  # from this thread, which lasts as long as the rank
    thread = threading.Thread(target=_fork_once, name="fork-server", daemon=True)
    thread.start()
    while thread.is_alive():
        meanwhile()
        thread.join(0.1)


def _fork_once() -> None:
    """Has the server fork one process, and kills it. That returns once the server is ready.

    A whole `Process` would import the main module again, where the server could not.
    """
    with suppress(Exception):  # the first worker will meet the same error
        status, task = forkserver.connect_to_new_process([])
        with open(status, "rb"), open(task, "wb"):
            os.kill(forkserver.read_signed(status), signal.SIGKILL)
