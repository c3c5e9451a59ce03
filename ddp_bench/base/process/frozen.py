"""Pickles an object once, for processes that `spawn` or `forkserver` start later."""

import ctypes
import mmap
import multiprocessing.context
import os
import pickle
import tempfile
import weakref
from multiprocessing import reduction
from typing import Any, NamedTuple

import torch
from torch import UntypedStorage

_MOST_BYTES = 2**30
_RECEIVED: list[int] = []  # in the new process: the descriptors that the pickle refers to


class Frozen:
    """Pass it to a `Process`, and it arrives as the object was when this was made.

    Torch pickles a tensor by moving it to shared memory. With `copy_tensors` it stays where it is.
    Raises PicklingError for what cannot be sent more than once, or is over 1 GiB.
    """

    def __init__(self, thing: Any, copy_tensors: bool) -> None:
        self._descriptors: list[int] = []
        self.size = 0
        with tempfile.TemporaryFile() as self._file:
            self.duplicate_for_child(self._file.fileno())
            pickler: Any = reduction.ForkingPickler(self, pickle.HIGHEST_PROTOCOL)
            table = pickler.dispatch_table
            share, reduce_tensor = table[UntypedStorage], table[torch.Tensor]
            by_descriptor = torch.multiprocessing.get_sharing_strategy() == "file_descriptor"

            def reduce_storage(storage: UntypedStorage) -> Any:
                if copy_tensors and storage.nbytes() < _MOST_BYTES:
                    return storage_of, (storage_bytes(storage),)
                if copy_tensors or not by_descriptor:
                    raise pickle.PicklingError("it holds a tensor that cannot be sent again")
                return share(storage)

            def reduce_on_cpu(tensor: torch.Tensor) -> Any:
                if not tensor.is_cpu:
                    raise pickle.PicklingError("it holds a tensor on the GPU")
                return reduce_tensor(tensor)

            table[UntypedStorage] = reduce_storage
            table[torch.Tensor] = table[torch.nn.Parameter] = reduce_on_cpu
            multiprocessing.context.set_spawning_popen(self)  # type: ignore[arg-type]
            try:
                pickler.dump(thing)
            finally:
                multiprocessing.context.set_spawning_popen(None)

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes
        if self.size > _MOST_BYTES:
            raise pickle.PicklingError("it takes over 1 GiB to copy")
        self._file.write(data)

    # While it pickles, it stands in for the starting process, which keeps descriptors for a child.

    def duplicate_for_child(self, descriptor: int) -> int:
        self._descriptors.append(os.dup(descriptor))
        weakref.finalize(self, os.close, self._descriptors[-1])
        return len(self._descriptors) - 1

    def DupFd(self, place: int) -> "_Descriptor":
        return _Descriptor(place)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, ([reduction.DupFd(descriptor) for descriptor in self._descriptors],)


class _Descriptor(NamedTuple):
    place: int

    def detach(self) -> int:
        return _RECEIVED[self.place]


def storage_bytes(storage: UntypedStorage) -> bytes:
    return ctypes.string_at(storage.data_ptr(), storage.nbytes())


def storage_of(data: bytes) -> UntypedStorage:
    storage = UntypedStorage(len(data), device="cpu")
    ctypes.memmove(storage.data_ptr(), data, len(data))
    return storage


def _load(descriptors: list[Any]) -> Any:
    _RECEIVED[:] = [descriptor.detach() for descriptor in descriptors]
    with open(_RECEIVED[0], "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        return pickle.loads(data)
