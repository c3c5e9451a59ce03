"""Reuses the shared memory in which a worker sends its large tensors.

Torch makes new shared memory for each tensor of each batch, and the kernel must then fault in and
zero every page of it. A buffer is shared memory that carries one batch after another. It serves
torch's own workers as well as ours, and the training process needs no code for it: what arrives
there is an ordinary shared tensor.

A buffer belongs to one worker, and is in one of three states (`_State`):

    FREE    Nothing refers to it. The worker's main thread may fill it.
    FILLED  A tensor in the worker uses it. That tensor reaches the memory through a NumPy view of
            its own, so a weak reference to the view says when the last such tensor has gone.
    LENT    It has been sent. It travels as a newly opened descriptor that holds a shared `flock`.
            The kernel keeps that lock for as long as any process has the descriptor or a mapping
            of it, so it covers views, NumPy arrays, forks and other queues.

No field is written to change the state: it is read from the weak reference and the lock. So a
batch is never overwritten while anything can still see it, and a buffer is free again if the
training process dies. If the worker dies, or drops a buffer, the memory lasts for as long as the
training process uses it.

The worker's main thread fills buffers, and whichever thread pickles the batch lends them. A third
thread drops all buffers of a worker that has gone idle.
"""

import ctypes
import enum
import fcntl
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from multiprocessing import reduction
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing import reductions

from ddp_bench.base import _compat
from ddp_bench.base.records.trace import Array
from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.base.telemetry.limits import shm_spare
from ddp_bench.loader.hooks import recorder
from ddp_bench.loader.inspection.batches import leaves

LEAST_BYTES = 2**18  # a smaller tensor gains nothing from a buffer
IDLE_S = 1.0  # a worker with nothing to do for so long gives up its buffers
_IDLE_CPU_S = 0.001  # the most CPU time that an idle worker uses in that time
_MOST_BUFFERS = 128  # beyond these the oldest are left to the script, which evidently keeps them
_UNUSED_BATCHES = 8  # a free buffer that has gone unused for so many batches is given up
_MOST_WASTE = 1.5  # a buffer may be so many times the size of its tensor
_MOST_LEAVES = 64  # only so many of a batch's parts are looked at


def reuse_buffers() -> None:
    """A `recorder.Setup`, which has this worker send its large tensors in buffers."""
    if torch.multiprocessing.get_sharing_strategy() == "file_descriptor":
        recorder.listen("buffers", _Lender)


class _State(enum.Enum):
    """Who may be using a buffer."""

    FREE = enum.auto()
    FILLED = enum.auto()
    LENT = enum.auto()


class _Buffer:
    """One piece of shared memory."""

    def __init__(self, size: int) -> None:
        self._storage = _compat.new_shared(size)
        self._memory: Array = torch.empty(0, dtype=torch.uint8).set_(self._storage).numpy()
        self._view: Callable[[], Array | None] = lambda: None
        self.descriptor = _compat.shared_descriptor(self._storage)
        self.address: int = self._storage.data_ptr()
        self.size = size
        self.used_in_batch = 0

    @property
    def state(self) -> _State:
        if self._view() is not None:  # looked at first, since it is lent before its view goes
            return _State.FILLED
        return _State.LENT if self.is_locked() else _State.FREE

    def is_locked(self) -> bool:
        """Whether any other process or descriptor still holds this buffer's shared lock."""
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        return False

    def new_storage(self, size: int) -> UntypedStorage:
        """A storage of its first bytes. The buffer is FILLED for as long as that lives."""
        view = self._memory[:size]
        self._view = weakref.ref(view)
        return torch.from_numpy(view).untyped_storage()


class _BufferPool:
    """One worker's buffers."""

    def __init__(self) -> None:
        self._buffers: list[_Buffer] = []  # the least recently used first
        self._batch = 0

    def begin_batch(self) -> None:
        """Gives up the buffers that have gone unused, and all of them if /dev/shm is filling."""
        self._batch += 1
        if self._buffers and not shm_spare():
            self._buffers = []
        oldest = self._batch - _UNUSED_BATCHES
        self._buffers = [
            buffer
            for buffer in self._buffers[-_MOST_BUFFERS:]
            if buffer.used_in_batch >= oldest or buffer.state is not _State.FREE
        ]

    def take(self, size: int) -> _Buffer | None:
        """A free buffer for so many bytes. None if there is none, and no room for one."""
        fitting = (each for each in self._buffers if size <= each.size <= _MOST_WASTE * size)
        if buffer := next((each for each in fitting if each.state is _State.FREE), None):
            self._buffers.remove(buffer)
        elif size <= shm_spare():
            self._drop_misfits(size)
            buffer = _Buffer(size)
        else:
            return None
        buffer.used_in_batch = self._batch
        self._buffers.append(buffer)
        return buffer

    def _drop_misfits(self, size: int) -> None:
        """Gives up as many free bytes as a new buffer takes, in case the batches' size varies."""
        for buffer in list(self._buffers):
            if size > 0 and buffer.used_in_batch < self._batch - 2 and buffer.state is _State.FREE:
                size -= buffer.size
                self._buffers.remove(buffer)


class _Lender:
    """A `recorder.BatchListener`, which puts each batch's large tensors into buffers."""

    def __init__(self) -> None:
        self._pool = _BufferPool()
        self._main_thread = threading.get_native_id()  # a dataset's own threads and forks get none
        self._buffer_of = weakref.WeakKeyDictionary[UntypedStorage, _Buffer]()
        self._copy_of = weakref.WeakKeyDictionary[UntypedStorage, UntypedStorage]()
        clock = time.pthread_getcpuclockid(threading.get_ident())
        threading.Thread(target=self._drop_when_idle, args=(clock,), daemon=True).start()
        reduction.register(UntypedStorage, self._reduce)
        _compat.stack_with(self._stack)

    def began(self, indices: Any) -> None:
        with suppress_in_script(OSError):
            self._pool.begin_batch()

    def ended(self, batch: Any) -> None:
        """Copies the tensors that the default collate function did not make into buffers.

        Torch would copy them into new shared memory next.
        """
        with suppress_in_script(Exception):
            for leaf in itertools.islice(leaves(batch), _MOST_LEAVES):
                if type(leaf) is not Tensor or not _fills_a_large_storage(leaf):
                    continue
                storage = leaf.untyped_storage()
                if storage in self._buffer_of:
                    continue
                self._copy_of.pop(storage, None)
                if (copy := self._new_storage(storage.nbytes())) is not None:
                    ctypes.memmove(copy.data_ptr(), storage.data_ptr(), storage.nbytes())
                    self._copy_of[storage] = copy

    def _new_storage(self, size: int) -> UntypedStorage | None:
        """A storage in a free buffer, or None if there is none for this thread."""
        if threading.get_native_id() != self._main_thread or not (buffer := self._pool.take(size)):
            return None
        storage = buffer.new_storage(size)
        self._buffer_of[storage] = buffer
        return storage

    def _stack(self, samples: Sequence[Any]) -> Tensor | None:
        """Stacks plain tensors into a buffer, as the default collate function would; else None."""
        first = samples[0]
        if not _is_plain(first) or len(samples) * first.nbytes <= LEAST_BYTES:
            return None
        if not all(_is_plain(each) and each.dtype == first.dtype for each in samples):
            return None
        if (storage := self._new_storage(len(samples) * first.nbytes)) is None:
            return None
        stacked = first.new_empty(0).set_(storage, 0, (len(samples), *first.shape))
        return torch.stack(list(samples), 0, out=stacked)

    def _reduce(self, storage: UntypedStorage) -> Any:
        """Pickles a storage: by lending its buffer if it has one, and otherwise as torch does."""
        sent = self._copy_of.pop(storage, storage)
        buffer = self._buffer_of.get(sent)
        if not buffer or buffer.address != sent.data_ptr():  # sharing it again has moved it
            return reductions.reduce_storage(storage)
        path = f"/proc/self/fd/{buffer.descriptor}"
        with suppress_in_script(OSError), open(path, "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            if buffer.is_locked():  # a sandbox may only pretend to lock
                lent = reduction.DupFd(file.fileno())
                return reductions.rebuild_storage_fd, (UntypedStorage, lent, sent.nbytes())
        return reductions.reduce_storage(sent.clone())  # moving it would strand its NumPy views

    def _drop_when_idle(self, clock: int) -> None:
        """The third thread's loop. `clock` counts the main thread's CPU time."""
        with suppress_in_script(OSError):  # the main thread has ended
            while True:
                cpu_s = time.clock_gettime(clock)
                time.sleep(IDLE_S)
                if time.clock_gettime(clock) < cpu_s + _IDLE_CPU_S:
                    self._pool = _BufferPool()


def _fills_a_large_storage(tensor: Tensor) -> bool:
    """Whether the tensor is worth a buffer.

    A part of a larger tensor, such as the dataset's own, is not: torch moves that to shared memory
    once, and never copies it again.
    """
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
