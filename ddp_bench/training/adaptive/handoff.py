"""Passes a worker's answer to the training process, through the socket that they already share.

Torch opens a new connection for each tensor's shared memory, which takes about a millisecond of CPU
time and needs the training process's GIL dozens of times. Here a small tensor is copied with the
rest of the answer, and a large one's descriptor follows it.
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

from ddp_bench import _compat

_MOST_COPIED_BYTES = 2**18  # for each tensor


@dataclass(frozen=True)
class Packed:
    pickled: memoryview
    shared: dict[int, UntypedStorage]  # by descriptor, which each keeps open


def pack(answer: Any) -> Packed:
    pickler: Any = reduction.ForkingPickler(file := io.BytesIO())
    as_torch_does, shared = pickler.dispatch_table[UntypedStorage], dict[int, UntypedStorage]()
    by_descriptor = torch.multiprocessing.get_sharing_strategy() == "file_descriptor"

    def reduce(storage: UntypedStorage) -> Any:
        size = storage.nbytes() if storage.device.type == "cpu" else 0
        if 0 < size <= _MOST_COPIED_BYTES:
            return _copied, (ctypes.string_at(storage.data_ptr(), size),)
        if size and by_descriptor and (descriptor := _compat.share(storage)) not in shared:
            shared[descriptor] = storage
            return _mapped, (size,)
        return as_torch_does(storage)

    pickler.dispatch_table[UntypedStorage] = reduce
    pickler.dump(answer)
    return Packed(file.getbuffer(), shared)


class Handoff:
    """One end of the socket. Make it before any thread uses the channel."""

    def __init__(self, channel: Connection) -> None:
        self._channel = channel
        self.socket = socket.fromfd(channel.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
        self.socket.setblocking(True)  # whatever the script has told socket.setdefaulttimeout

    def send(self, packed: Packed) -> None:
        self._channel.send_bytes(packed.pickled)
        for descriptor in packed.shared:
            reduction.sendfds(self.socket, [descriptor])

    def receive(self) -> Any:
        unpickler = _Unpickler(io.BytesIO(self._channel.recv_bytes()))
        unpickler.source = self.socket
        return unpickler.load()


class _Unpickler(pickle.Unpickler):
    source: socket.socket

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return partial(_mapped, source=self.source) if found is _mapped else found


def _copied(data: bytes) -> UntypedStorage:
    storage = UntypedStorage(len(data), device="cpu")
    ctypes.memmove(storage.data_ptr(), data, len(data))
    return storage


def _mapped(size: int, source: socket.socket) -> UntypedStorage:
    (descriptor,) = reduction.recvfds(source, 1)
    try:
        storage: UntypedStorage = _compat.map_shared(descriptor, size)
    finally:
        os.close(descriptor)
    return storage
