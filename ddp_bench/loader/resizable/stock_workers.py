"""Reused buffers for torch's own workers, such as a stream's. The training process needs no help.

Each batch travels as a new descriptor of its buffer, which holds a shared `flock`. The kernel
releases that when no process has the descriptor or its mapping, and only then is the buffer reused.
"""

import fcntl
import itertools
import threading
import time
import weakref
from collections.abc import Sequence
from multiprocessing import reduction
from typing import Any

from torch import Tensor, UntypedStorage
from torch.multiprocessing import reductions

from ddp_bench.base import _compat
from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.loader.hooks import recorder
from ddp_bench.loader.inspection.batches import leaves
from ddp_bench.loader.resizable import buffers
from ddp_bench.loader.resizable.buffers import Buffer, BufferPool, Returned

_MOST_LEAVES = 64  # of a batch, that are looked at
_IDLE_CPU_S = 0.001


def reuse_buffers() -> None:
    """A `Setup`. Our own workers have their buffers already."""
    if buffers.can_be_used() and not recorder.in_our_worker():
        recorder.listen("buffers", _Lender)


class _Lender:
    """A `recorder.BatchListener`. Only the main thread uses the pool. The queue's thread lends
    buffers that are in use, and an idle worker's pool is dropped whole."""

    def __init__(self) -> None:
        self._pool: BufferPool | None = None
        self._buffers = weakref.WeakKeyDictionary[UntypedStorage, Buffer | None]()
        self._copies = weakref.WeakKeyDictionary[UntypedStorage, UntypedStorage]()
        clock = time.pthread_getcpuclockid(threading.get_ident())
        threading.Thread(target=self._drop_when_idle, args=(clock,), daemon=True).start()
        reduction.register(UntypedStorage, self._reduce)
        _compat.stack_with(self._stack)

    def began(self, indices: Any) -> None:
        if (pool := self._pool) is None:
            pool = self._pool = BufferPool()
        with suppress_in_script(OSError):
            unused = (each for each in pool if each.view() is None and each.lent)
            pool.begin_batch(Returned(tuple(b.id for b in unused if not _is_held(b))), True)

    def ended(self, batch: Any) -> None:
        """Copies what the default collate function did not make, as torch would do next."""
        if (pool := self._pool) is None:
            return
        with suppress_in_script(Exception):
            for leaf in itertools.islice(leaves(batch), _MOST_LEAVES):
                if type(leaf) is Tensor and buffers.fills_its_storage(leaf):
                    self._copies.pop(storage := leaf.untyped_storage(), None)
                    if (copy := pool.copy(storage)) is not None:
                        self._buffers[copy], self._copies[storage] = pool.holding(copy), copy

    def _stack(self, samples: Sequence[Any]) -> Tensor | None:
        if (pool := self._pool) is None or (stacked := pool.stack(samples)) is None:
            return None
        storage = stacked.untyped_storage()
        self._buffers[storage] = pool.holding(storage)
        return stacked

    def _reduce(self, storage: UntypedStorage) -> Any:
        sent = self._copies.pop(storage, storage)
        buffer = self._buffers.get(sent)
        if not buffer or buffer.storage.data_ptr() != sent.data_ptr():
            return reductions.reduce_storage(storage)
        with (
            suppress_in_script(OSError),
            open(f"/proc/self/fd/{_descriptor(buffer)}", "r+b") as file,
        ):
            fcntl.flock(file, fcntl.LOCK_SH)
            if _is_held(buffer):  # a sandbox may only pretend to lock
                buffer.lent, lent = 1, reduction.DupFd(file.fileno())
                return reductions.rebuild_storage_fd, (UntypedStorage, lent, sent.nbytes())
        return reductions.reduce_storage(sent.clone())  # moving it would strand its NumPy views

    def _drop_when_idle(self, clock: int) -> None:
        with suppress_in_script(OSError):  # the main thread has ended
            while True:
                cpu_s = time.clock_gettime(clock)
                time.sleep(buffers.IDLE_S)
                if time.clock_gettime(clock) < cpu_s + _IDLE_CPU_S:
                    self._pool = None


def _descriptor(buffer: Buffer) -> int:
    return _compat.share(buffer.storage)


def _is_held(buffer: Buffer) -> bool:
    try:
        fcntl.flock(descriptor := _descriptor(buffer), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    return False
