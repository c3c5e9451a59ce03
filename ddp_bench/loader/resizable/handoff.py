"""Passes a worker's answer to the training process, through the socket that they already share.

Torch opens a new connection for each tensor's shared memory, which takes about a millisecond of CPU
time and needs the training process's GIL dozens of times. Here a small tensor is copied with the
rest of the answer, and a large one lies in a reused buffer, or follows as a descriptor or as bytes.
"""

import ctypes
import io
import os
import pickle
import socket
from dataclasses import dataclass
from functools import partial
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import UntypedStorage

from ddp_bench.base import _compat
from ddp_bench.base.process.frozen import storage_bytes, storage_of
from ddp_bench.loader.resizable import buffers
from ddp_bench.loader.resizable.buffers import LEAST_BYTES, Buffer, BufferPool, Leases


@dataclass(frozen=True)
class Packed:
    pickled: memoryview
    large: list[tuple[UntypedStorage, int | None]]  # with its descriptor, if it is shared


def pack(answer: Any, share: bool, pool: BufferPool | None = None) -> Packed:
    """Without `share`, tensors arrive in ordinary memory. A script with no workers may keep any
    number of them, and each shared one would hold a descriptor and a part of /dev/shm."""
    pickler: Any = reduction.ForkingPickler(file := io.BytesIO())
    as_torch_does = dict(pickler.dispatch_table)
    large: list[tuple[UntypedStorage, int | None]] = []
    by_descriptor = buffers.can_be_used()
    whole: set[int] = set()
    lent: list[tuple[Buffer, UntypedStorage]] = []

    def reduce_tensor(tensor: torch.Tensor) -> Any:
        if buffers.fills_its_storage(tensor):
            whole.add(tensor.untyped_storage().data_ptr())
        return as_torch_does[torch.Tensor](tensor)

    def reduce(storage: UntypedStorage) -> Any:
        size = storage.nbytes() if storage.device.type == "cpu" else 0
        if 0 < size <= LEAST_BYTES:
            return storage_of, (storage_bytes(storage),)
        if not size or (share and not by_descriptor):
            return as_torch_does[UntypedStorage](storage)
        if pool is not None:
            if storage.data_ptr() in whole and (copy := pool.copy(storage)) is not None:
                storage = copy
            if buffer := pool.holding(storage):
                lent.append((buffer, storage))
                if not buffer.is_mapped:
                    large.append((buffer.storage, _compat.share(buffer.storage)))
                return _leased, (buffer.id, size, 0 if buffer.is_mapped else len(buffer.memory))
        large.append((storage, _compat.share(storage) if share else None))
        return (_mapped if share else _streamed), (size,)

    pickler.dispatch_table[UntypedStorage] = reduce
    if pool is not None:
        pickler.dispatch_table[torch.Tensor] = reduce_tensor
    pickler.dump(answer)
    for buffer, _ in lent:
        buffer.lent, buffer.is_mapped = buffer.lent + 1, True
    dropped = (
        [] if pool is None else [*pool.dropped, *(b.id for b, s in lent if not pool.holding(s))]
    )
    pickle.dump(dropped, file)
    if pool is not None:
        pool.dropped.clear()
    return Packed(file.getbuffer(), large)


class Handoff:
    """One end of the socket. Make it before any thread uses the channel."""

    def __init__(self, channel: Connection) -> None:
        self._channel, self.leases = channel, Leases()
        self.socket = socket.fromfd(channel.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
        self.socket.setblocking(True)  # whatever the script has told socket.setdefaulttimeout

    def send(self, packed: Packed) -> None:
        self._channel.send_bytes(packed.pickled)
        for storage, descriptor in packed.large:
            if descriptor is None:
                self.socket.sendall(_view(storage))
            else:
                socket.send_fds(self.socket, [b"."], [descriptor])

    def receive(self) -> Any:
        unpickler = _Unpickler(file := io.BytesIO(self._channel.recv_bytes()))
        unpickler.source, unpickler.leases = self.socket, self.leases
        answer = unpickler.load()
        self.leases.forget(pickle.load(file))
        return answer


class _Unpickler(pickle.Unpickler):
    source: socket.socket
    leases: Leases

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is _leased:
            return partial(found, source=self.source, leases=self.leases)
        reads_on = found is _mapped or found is _streamed
        return partial(found, source=self.source) if reads_on else found


def _view(storage: UntypedStorage) -> memoryview:
    return memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())).cast("B")


def _streamed(size: int, source: socket.socket) -> UntypedStorage:
    left = _view(storage := UntypedStorage(size, device="cpu"))
    while left:
        if not (count := source.recv_into(left, 0, socket.MSG_WAITALL)):
            raise EOFError
        left = left[count:]
    return storage


def _leased(
    buffer_id: int, size: int, new_bytes: int, source: socket.socket, leases: Leases
) -> UntypedStorage:
    if new_bytes:
        leases.add(buffer_id, _mapped(new_bytes, source))
    return leases.lend(buffer_id, size)


def _mapped(size: int, source: socket.socket) -> UntypedStorage:
    data, descriptors, _, _ = socket.recv_fds(source, 1, 1)
    if not descriptors:
        raise OSError("Too many open files. Raise the limit with ulimit -n") if data else EOFError
    try:
        storage: UntypedStorage = _compat.map_shared(descriptors[0], size)
    finally:
        os.close(descriptors[0])
    return storage
