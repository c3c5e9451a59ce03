"""What runs in a worker process. To the dataset it is a DataLoader's worker."""

import contextlib
import gc
import os
import pickle
import queue
import select
import threading
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

from ddp_bench import _compat
from ddp_bench.training.adaptive.handoff import Handoff, Packed, pack
from ddp_bench.training.adaptive.seeds import seed_globals

STOP = b""
_PARENT_CHECK_MS = 1000


@dataclass(frozen=True)
class WorkerSpec:
    """The parts of a loader that a worker needs."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool
    worker_init_fn: Callable[[int], None] | None
    base_seed: int


def run_worker(spec: WorkerSpec, worker_id: int, num_workers: int, channel: Connection) -> None:
    """Answers each pickled `(ticket, seed, indices)` with `(ticket, batch, error)`."""
    gc.freeze()  # a collection would copy every page of the objects that a fork inherits
    _compat.start_as_worker(spec.base_seed, worker_id)
    torch.set_num_threads(1)

    def set_info(seed: int) -> None:
        info = _compat.worker_info(worker_id, num_workers, seed, spec.dataset)
        _compat.set_worker_info(info)

    set_info(spec.base_seed + worker_id)
    tasks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    answers: queue.SimpleQueue[Packed] = queue.SimpleQueue()
    stopped, init_error = threading.Event(), None
    threading.Thread(target=_write, args=(Handoff(channel), answers), daemon=True).start()
    threading.Thread(target=_read, args=(channel, tasks, stopped), daemon=True).start()
    with contextlib.suppress(KeyboardInterrupt):
        try:
            if spec.worker_init_fn:
                spec.worker_init_fn(worker_id)
        except Exception:
            init_error = _compat.wrap_exception(worker_id)
        fetch = _compat.map_fetcher(spec.dataset, spec.batched, spec.collate_fn)
        while (task := tasks.get()) != STOP and not stopped.is_set():
            ticket, seed, indices = pickle.loads(task)
            seed_globals(seed)
            set_info(seed)
            try:
                answers.put(pack((ticket, None if init_error else fetch(indices), init_error)))
            except Exception:
                answers.put(pack((ticket, None, _compat.wrap_exception(worker_id))))


def _read(channel: Connection, tasks: queue.SimpleQueue[bytes], stopped: threading.Event) -> None:
    """Empties the pipe at once, so that the training process never waits to write to it."""
    parent, poller = os.getppid(), select.poll()
    poller.register(channel, select.POLLIN)
    with contextlib.suppress(EOFError, OSError):
        while os.getppid() == parent:
            if poller.poll(_PARENT_CHECK_MS):
                if (task := channel.recv_bytes()) == STOP:
                    break
                tasks.put(task)
    stopped.set()
    tasks.put(STOP)


def _write(handoff: Handoff, answers: queue.SimpleQueue[Packed]) -> None:
    with contextlib.suppress(OSError):
        while True:
            handoff.send(answers.get())
