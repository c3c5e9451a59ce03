"""Pickles an object once, for processes that `spawn` or `forkserver` start later."""

import mmap
import os
import pickle
import weakref
from multiprocessing import reduction
from typing import Any

import torch
from torch import UntypedStorage

from ddp_bench.base.files import unnamed_file
from ddp_bench.base.process import descriptors

_MOST_BYTES = 2**30


class Frozen:
    """A pickled object. Pass it to a `Process`, and it arrives as it was when this was made.

    Raises PicklingError for an object that cannot be sent more than once, or is over 1 GiB.
    """

    def __init__(self, thing: Any) -> None:
        self._size_bytes = 0
        pickler: Any = reduction.ForkingPickler(self, pickle.HIGHEST_PROTOCOL)
        reducers = pickler.dispatch_table
        reduce_tensor = reducers[torch.Tensor]

        def reduce_on_cpu(tensor: torch.Tensor) -> Any:
            if not tensor.is_cpu:
                raise pickle.PicklingError("it holds a tensor on the GPU")
            return reduce_tensor(tensor)

        def refuse(storage: UntypedStorage) -> Any:
            raise pickle.PicklingError("it holds a tensor that can be sent only once")

        reducers[torch.Tensor] = reducers[torch.nn.Parameter] = reduce_on_cpu
        if torch.multiprocessing.get_sharing_strategy() != "file_descriptor":
            reducers[UntypedStorage] = refuse
        with open(unnamed_file(), "w+b") as self._file:
            referred_to = descriptors.dump(pickler, thing)
            self._descriptors = [os.dup(self._file.fileno()), *referred_to]
        weakref.finalize(self, descriptors.close_all, self._descriptors)

    def write(self, data: Any) -> None:
        """The pickler calls this with each part of its output."""
        self._size_bytes += memoryview(data).nbytes
        if self._size_bytes > _MOST_BYTES:
            raise pickle.PicklingError("it takes over 1 GiB to copy")
        self._file.write(data)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, ([reduction.DupFd(descriptor) for descriptor in self._descriptors],)


def _load(received: list[Any]) -> Any:
    """In the new process: loads the pickle from the first descriptor, and gives it the others."""
    pickled, *referred_to = (each.detach() for each in received)
    with open(pickled, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        return descriptors.loads(data, referred_to)
