"""Private names that the timed loop uses."""

import time
from collections.abc import Callable
from typing import Any

PRIVATE_NAMES = {
    "a DataLoader": ("_get_iterator",),
    "a DataLoader's iterator": ("_try_get_data",),
}


def on_new_iterator(loader: Any, callback: Callable[[Any], None]) -> None:
    """Calls back with each iterator that the loader makes, however a subclass wraps it."""
    make = loader._get_iterator

    def make_and_tell() -> Any:
        callback(iterator := make())
        return iterator

    vars(loader)["_get_iterator"] = make_and_tell


def poll_while_waiting(iterator: Any, check: Callable[[], None], period_s: float) -> None:
    """Has the iterator call `check`, which may raise, while it waits for a worker. It then also
    notices a worker's death within the period."""
    try_get = iterator._try_get_data

    def polling(timeout: float = period_s) -> Any:
        ends = time.monotonic() + timeout
        while not (answer := try_get(period_s))[0] and time.monotonic() < ends:
            check()
        return answer

    iterator._try_get_data = polling


def release_pinned_cache() -> None:
    """Gives back the pinned blocks that torch keeps for reuse, where it has a way to."""
    import torch

    if torch.cuda.is_initialized():
        public = getattr(torch.accelerator, "empty_host_cache", None)
        if release := public or getattr(torch._C, "_host_emptyCache", None):
            release()
