"""What runs in a worker process of a resizable iterator.

The main thread makes the batches. One more thread reads tasks from the socket and another writes
answers to it, so that neither the worker nor the training process ever waits for the other to read.
"""

import gc
import os
import pickle
import queue
import select
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from ddp_bench.base import _compat
from ddp_bench.base.suppression import suppress
from ddp_bench.loader.hooks import recorder
from ddp_bench.loader.resizable.handoff import Handoff, Packed, pack
from ddp_bench.loader.resizable.seeds import SeedKeys, seed_batch
from ddp_bench.loader.safety.worker_watch import WorkerReport, WorkerWatch

_PARENT_CHECK_MS = 1000
_KEYS_POLL_S = 0.001


@dataclass(frozen=True)
class WorkerSpec:
    """The parts of a loader that a worker needs."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    recorder: Callable[[Any], Any]  # calls `collate_fn`, and records the batch's costs
    batched: bool  # a task holds a list of indices, and not a single one
    worker_init_fn: Callable[[int], None] | None
    base_seed: int
    watches_dataset: bool  # see `WorkerWatch`
    peak_is_known: bool  # an earlier worker has reported its memory
    seed_keys: SeedKeys = field(default_factory=SeedKeys)


class Ready(NamedTuple):
    """A worker's first message, which says that it can make batches."""

    start_cpu_s: float


class BatchAnswer(NamedTuple):
    """A worker's answer to one task."""

    ticket: int
    batch: Any
    error: Any = None  # as `_compat.wrap_exception` gives it
    report: WorkerReport | None = None  # comes with a few of the batches


def run_worker(spec: WorkerSpec, worker_id: int, count: int, channel: Connection) -> None:
    """Answers each task that `Worker.send` sends, until the channel is shut down."""
    gc.freeze()  # a collection would copy every page of the objects that a fork inherits
    recorder.become_worker(worker_id)
    _compat.start_as_worker(spec.base_seed, worker_id)
    torch.set_num_threads(1)
    tasks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    answers: queue.SimpleQueue[Packed] = queue.SimpleQueue()
    stopped = threading.Event()
    threading.Thread(target=_write, args=(Handoff(channel), answers), daemon=True).start()
    threading.Thread(target=_read, args=(channel, tasks, stopped), daemon=True).start()
    with suppress(KeyboardInterrupt):
        watch = WorkerWatch(spec.dataset, spec.collate_fn, spec.watches_dataset, spec.peak_is_known)
        _compat.set_worker_info(watch.worker_info(worker_id, count, spec.base_seed + worker_id))
        init_error = _initialize(spec, worker_id, watch)
        # Wait for worker 0 to write the seed keys.
        while not (keys := spec.seed_keys.read()) and not stopped.wait(_KEYS_POLL_S):
            pass
        answers.put(pack(Ready(time.process_time())))
        fetch = _compat.map_fetcher(spec.dataset, spec.batched, spec.recorder)
        while (task := tasks.get()) and not stopped.is_set():
            ticket, seed_number, indices = pickle.loads(task)
            if init_error:
                answers.put(pack(BatchAnswer(ticket, None, init_error)))
                continue
            seed_batch(keys, seed_number)
            try:
                answers.put(pack(BatchAnswer(ticket, fetch(indices), None, watch.after_batch())))
            except Exception:
                answers.put(pack(BatchAnswer(ticket, None, _compat.wrap_exception(worker_id))))


def _initialize(spec: WorkerSpec, worker_id: int, watch: WorkerWatch) -> Any:
    """Calls `worker_init_fn`, and returns its error, if any. Worker 0 then writes the seed keys."""
    try:
        if spec.worker_init_fn:
            with watch.initializing():
                spec.worker_init_fn(worker_id)
        return None
    except Exception:
        return _compat.wrap_exception(worker_id)
    finally:
        if worker_id == 0:
            spec.seed_keys.write_once()


def _read(channel: Connection, tasks: queue.SimpleQueue[bytes], stopped: threading.Event) -> None:
    """Moves tasks from the socket to the queue. An empty one tells the main thread to leave."""
    parent = os.getppid()
    poller = select.poll()
    poller.register(channel, select.POLLIN)
    with suppress(EOFError, OSError):
        while os.getppid() == parent:
            if poller.poll(_PARENT_CHECK_MS):
                tasks.put(channel.recv_bytes())
    stopped.set()
    tasks.put(b"")


def _write(handoff: Handoff, answers: queue.SimpleQueue[Packed]) -> None:
    """Moves answers from the queue to the socket, until that closes."""
    with suppress(OSError):
        while True:
            handoff.send(answers.get())
    # If sending failed for another reason, the rank must not wait for the rest of that answer.
    with suppress(OSError):
        handoff.socket.shutdown(socket.SHUT_RDWR)
