"""The fork server of one of our own ranks. From Python 3.14, workers start from one by default.

A training script's server imports the script, and so its workers start with all their modules
loaded. Our ranks have no script, and each worker would spend seconds on importing torch.
"""

import multiprocessing
from collections.abc import Iterable


def preload_modules_of(objects: Iterable[object]) -> None:
    """Has the server import what it takes to unpickle them, unless it is already running."""
    owners = (each if callable(each) else type(each) for each in objects)
    modules = {getattr(owner, "__module__", None) for owner in owners}
    names = sorted(name for name in modules if isinstance(name, str))
    multiprocessing.set_forkserver_preload(["__main__", f"{__package__}.in_fork_server", *names])


def start() -> None:
    """Starts the server and waits for its imports. A job pays for that once, not in each epoch."""
    process = multiprocessing.get_context("forkserver").Process()
    process.start()
    process.join()
    process.close()
