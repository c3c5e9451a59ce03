"""Starts a process without fixing the start method of the script that we run in."""

import multiprocessing
from typing import Any


def start(process: Any) -> None:
    """Starts it, and leaves the script free to call `set_start_method` later."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    try:
        process.start()
    finally:
        multiprocessing.set_start_method(chosen, force=True)
