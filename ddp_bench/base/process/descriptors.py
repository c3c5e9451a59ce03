"""Pickles an object whose file descriptors travel beside the pickle, by a way that we choose.

A shared tensor, a lock or a pipe is pickled as a file descriptor. Left alone, `multiprocessing`
has the receiver open a new connection to fetch each one, which is slow and works only once. While
it starts a process, though, it hands the descriptors to the object that starts that process. We
stand in for that object, so every library's own reducer still does the pickling.
"""

import multiprocessing.context
import os
import pickle
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

_receiving = threading.local()  # its `descriptors` are those of the pickle that is being loaded


def dump(pickler: pickle.Pickler, thing: Any) -> list[int]:
    """Pickles `thing`, and returns copies of the descriptors that the pickle refers to.

    The caller must close them.
    """
    collector = _Collector()
    multiprocessing.context.set_spawning_popen(collector)  # type: ignore[arg-type]
    try:
        pickler.dump(thing)
    except BaseException:
        close_all(collector.descriptors)
        raise
    finally:
        multiprocessing.context.set_spawning_popen(None)
    return collector.descriptors


def loads(data: Any, descriptors: Sequence[int]) -> Any:
    """Loads what `dump` pickled. It takes over the descriptors, and closes those not needed."""
    unclaimed = dict(enumerate(descriptors))
    _receiving.descriptors = unclaimed
    try:
        return pickle.loads(data)
    finally:
        close_all(list(unclaimed.values()))


def close_all(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


class _Collector:
    """Collects descriptors, through the two methods that `multiprocessing` calls for each."""

    def __init__(self) -> None:
        self.descriptors: list[int] = []

    def duplicate_for_child(self, descriptor: int) -> int:
        self.descriptors.append(os.dup(descriptor))
        return len(self.descriptors) - 1

    def DupFd(self, position: int) -> "_Placeholder":
        return _Placeholder(position)


class _Placeholder(NamedTuple):
    """Stands for one descriptor in the pickle."""

    position: int

    def detach(self) -> int:
        descriptor: int = _receiving.descriptors.pop(self.position)
        return descriptor
