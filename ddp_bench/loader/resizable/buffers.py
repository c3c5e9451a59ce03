"""Shared memory that carries batch after batch, so that neither side maps and faults it in again.

Each use of a buffer goes through a NumPy view of its own, which the tensor's storage keeps alive.
So a weak reference to that view says whether any tensor, view or array still uses the memory.
"""

import ctypes
import itertools
import os
import shutil
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ddp_bench.base import _compat
from ddp_bench.base.records.trace import Array

LEAST_BYTES = 2**18  # a smaller tensor is copied with the rest of the answer
IDLE_S = 1.0  # a worker with nothing to do for so long gives up its buffers
_MOST_BUFFERS = 128  # beyond these the oldest are left to the script, which evidently keeps them
_UNUSED_BATCHES = 8  # after which a free buffer is given up
_FORKS = itertools.count()


class Returned(NamedTuple):
    """Buffers that the training process has let go of, by id."""

    free: tuple[int, ...] = ()
    spoiled: tuple[int, ...] = ()  # it forked meanwhile, and the child may still be reading


@dataclass(eq=False)
class Buffer:
    id: int
    storage: UntypedStorage
    memory: Array
    used_in: int = 0  # the batch
    view: Callable[[], Array | None] = field(default=lambda: None)
    lent: int = 0  # times that the training process has it
    is_mapped: bool = False  # by the training process

    @property
    def is_free(self) -> bool:
        return self.view() is None and not self.lent  # it is lent before its view goes


class BufferPool:
    """A worker's buffers. Call `begin_batch` before each batch."""

    def __init__(self) -> None:
        self._buffers: dict[int, Buffer] = {}  # by address, the least recently used first
        self._ids, self._batch, self._allowed = itertools.count(), 0, False
        self._thread = threading.get_native_id()  # a dataset's own threads and forks get none
        self.dropped: list[int] = []  # the ids that the training process has yet to be told of

    def __len__(self) -> int:
        return len(self._buffers)

    def __iter__(self) -> Iterator[Buffer]:
        return iter(self._buffers.values())

    def begin_batch(self, returned: Returned, allowed: bool) -> None:
        self._batch += 1
        # Idle buffers are memory that the script's own loader would not hold.
        self._allowed = allowed and (not self._buffers or _shm_has_room())
        for buffer in list(self._buffers.values()):
            buffer.lent -= returned.free.count(buffer.id)
            stale = buffer.is_free and buffer.used_in < self._batch - _UNUSED_BATCHES
            if stale or buffer.id in returned.spoiled or not self._allowed:
                self._drop(buffer)

    def clear(self) -> None:
        for buffer in list(self._buffers.values()):
            self._drop(buffer)

    def take(self, size: int) -> Tensor | None:
        """Bytes that nothing else uses, with stale contents. None if buffers are not to be used."""
        if not self._allowed or size <= LEAST_BYTES or threading.get_native_id() != self._thread:
            return None
        free = [buffer for buffer in self._buffers.values() if buffer.is_free]
        fitting = (each for each in reversed(free) if size <= len(each.memory) <= 1.5 * size)
        if not (buffer := next(fitting, None) or self._new(size, free)):
            return None
        self._buffers.pop(address := buffer.storage.data_ptr(), None)
        self._buffers[address], view = buffer, buffer.memory[:size]
        buffer.view, buffer.used_in = weakref.ref(view), self._batch
        return torch.from_numpy(view)

    def holding(self, storage: UntypedStorage) -> Buffer | None:
        return self._buffers.get(storage.data_ptr())

    def copy(self, storage: UntypedStorage) -> UntypedStorage | None:
        """None if it is in a buffer already, or gets none."""
        if self.holding(storage) or (memory := self.take(storage.nbytes())) is None:
            return None
        ctypes.memmove(memory.data_ptr(), storage.data_ptr(), storage.nbytes())
        return memory.untyped_storage()

    def stack(self, samples: Sequence[Any]) -> Tensor | None:
        """What the default collate function makes of plain tensors, without new shared memory."""
        first = samples[0]
        if not _is_plain(first) or len(samples) * first.nbytes <= LEAST_BYTES:
            return None
        if not all(_is_plain(each) and each.dtype == first.dtype for each in samples):
            return None
        if (memory := self.take(len(samples) * first.nbytes)) is None:
            return None
        out = first.new_empty(0).set_(memory.untyped_storage(), 0, (len(samples), *first.shape))
        return torch.stack(list(samples), 0, out=out)

    def _new(self, size: int, free: list[Buffer]) -> Buffer | None:
        """Makes room by giving up free ones that no batch has fitted lately."""
        if not _shm_has_room(size):
            return None
        freed = 0
        for buffer in free:
            if freed < size and buffer.used_in < self._batch - 2:
                freed += len(buffer.memory)
                self._drop(buffer)
        if len(self._buffers) >= _MOST_BUFFERS:
            self._drop(next(iter(self._buffers.values())))
        storage = _compat.new_shared(size)
        return Buffer(next(self._ids), storage, _bytes_of(storage))

    def _drop(self, buffer: Buffer) -> None:
        del self._buffers[buffer.storage.data_ptr()]
        self.dropped += [buffer.id] * buffer.is_mapped


class Leases:
    """One worker's buffers in the training process. A receiving thread lends them out."""

    forks = 0

    def __init__(self) -> None:
        self._memory: dict[int, Array] = {}
        self._lent: deque[tuple[int, weakref.ref[Array], int]] = deque(maxlen=2 * _MOST_BUFFERS)

    def add(self, buffer_id: int, storage: UntypedStorage) -> None:
        self._memory[buffer_id] = _bytes_of(storage)

    def lend(self, buffer_id: int, size: int) -> UntypedStorage:
        forks, view = Leases.forks, self._memory[buffer_id][:size]
        self._lent.append((buffer_id, weakref.ref(view), forks))
        return torch.from_numpy(view).untyped_storage()

    def forget(self, ids: Sequence[int] | None = None) -> None:
        """All of them by default. The memory lasts for as long as a batch uses it."""
        for buffer_id in list(self._memory) if ids is None else ids:
            self._memory.pop(buffer_id, None)

    def returned(self) -> Returned:
        free, spoiled = list[int](), list[int]()
        for _ in range(len(self._lent)):
            buffer_id, view, forks = lease = self._lent.popleft()
            if view() is None:
                (free if forks == Leases.forks else spoiled).append(buffer_id)
            elif buffer_id in self._memory:
                self._lent.append(lease)
        return Returned(tuple(free), tuple(spoiled))


def _count_fork() -> None:
    Leases.forks = next(_FORKS) + 1


os.register_at_fork(before=_count_fork, after_in_parent=_count_fork)


def can_be_used() -> bool:
    return bool(torch.multiprocessing.get_sharing_strategy() == "file_descriptor")


def fills_its_storage(tensor: Tensor) -> bool:
    """Whether it is worth a buffer. A part of a larger tensor, such as the dataset's own, is not:
    torch moves that to shared memory once, and never copies it again."""
    if tensor.layout is not torch.strided or not tensor.is_cpu or tensor.is_nested:
        return False
    storage = tensor.untyped_storage()
    return 2 * tensor.nbytes >= storage.nbytes() > LEAST_BYTES and not storage.is_shared()


def _is_plain(sample: Any) -> bool:
    return (
        type(sample) is Tensor
        and sample.is_cpu
        and sample.layout is torch.strided
        and not (sample.requires_grad or sample.is_quantized or sample.is_nested)
    )


def _bytes_of(storage: UntypedStorage) -> Array:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()


def _shm_has_room(size: int = 0) -> bool:
    usage = shutil.disk_usage("/dev/shm")
    return usage.free - size > usage.total / 2
