"""What runs in a worker process."""

import gc
import os
import pickle
import queue
import select
import signal
import threading
import time
from collections.abc import Callable, Set
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from ddp_bench.base import _compat, signals
from ddp_bench.base.suppression import suppress
from ddp_bench.loader.hooks import recorder
from ddp_bench.loader.resizable import buffers
from ddp_bench.loader.resizable.buffers import BufferPool, Returned
from ddp_bench.loader.resizable.handoff import Handoff, Packed, pack
from ddp_bench.loader.resizable.seeds import KEYS_BYTES, RandomPositions, seed_batch
from ddp_bench.loader.safety.state import DatasetState

_PARENT_CHECK_MS = 1000
_KEYS_POLL_S = 0.001


@dataclass(frozen=True)
class WorkerSpec:
    """The parts of a loader that a worker needs."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    recorder: Callable[[Any], Any]  # calls `collate_fn`
    batched: bool
    worker_init_fn: Callable[[int], None] | None
    base_seed: int
    own_workers: int  # the script's count
    keys: Any  # shared bytes: the keys of `seeds`, and then 1 once they are written
    expected: Set[tuple[str, str]] | None  # the `DatasetState.unpickled` that it must find


class Ready(NamedTuple):
    """A worker's first message."""

    cpu_s: float  # that its start took
    reader_thread: int
    problem: str | None  # why it cannot stand in for the script's loader


class Answer(NamedTuple):
    ticket: int
    batch: Any
    error: Any = None  # as `_compat.wrap_exception` gives it
    drew: Set[int] = frozenset()  # the generators that it drew from, if the script has no workers
    changes: tuple[int, ...] | None = ()  # to the dataset, as `DatasetState.changes` gives them
    is_first: bool = False  # of this worker's batches


def run_worker(
    spec: WorkerSpec, worker_id: int, count: int, channel: Connection, handlers: signals.Handlers
) -> None:
    """Answers each pickled task, as `Worker.send` makes it, until the channel is shut down.

    For a script with workers it is a DataLoader's worker. For one without, the dataset finds what
    it would in the training process: no worker info, and no call of `worker_init_fn`.
    """
    gc.freeze()  # a collection would copy every page of the objects that a fork inherits
    own = spec.own_workers
    recorder.become_worker(worker_id)
    if worker_id < own:  # torch's workers run the script's handlers too
        for number, handler in handlers.items():
            signal.signal(number, handler)
    _compat.start_as_worker(spec.base_seed, worker_id)
    if worker_id >= own:
        signals.ignore_script_signals()
    torch.set_num_threads(1)
    tasks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    answers: queue.SimpleQueue[Packed] = queue.SimpleQueue()
    stopped = threading.Event()
    reader = threading.Thread(target=_read, args=(channel, tasks, stopped), daemon=True)
    threading.Thread(target=_write, args=(Handoff(channel), answers), daemon=True).start()
    reader.start()
    with suppress(KeyboardInterrupt):
        init_error = _initialize(spec, worker_id, count) if own else None
        while not spec.keys[KEYS_BYTES] and not stopped.wait(_KEYS_POLL_S):
            pass
        state = None if own else DatasetState(spec.dataset, spec.collate_fn)
        problem = _difference(spec.expected, state.unpickled) if spec.expected and state else None
        answers.put(pack(Ready(time.process_time(), reader.native_id or 0, problem), False))
        fetch = _compat.map_fetcher(spec.dataset, spec.batched, spec.recorder)
        is_first, changes = True, None
        pool = _buffer_pool() if own else None
        while (task := _next_task(tasks, answers, pool)) and not stopped.is_set():
            ticket, number, indices, returned, reuses_memory = pickle.loads(task)
            if pool is not None:
                pool.begin_batch(Returned(*returned), reuses_memory)
            seed_batch(bytes(spec.keys)[:KEYS_BYTES], number)
            seeded = None if own else RandomPositions()
            try:
                batch = None if init_error else fetch(indices)
                drew = seeded.moved() if seeded else set()
                changes = state.changes() if state else ()
                answer = Answer(ticket, batch, init_error, drew, changes, is_first)
                answers.put(pack(answer, own > 0, pool))
                del batch, answer
            except (Exception, SystemExit) as error:
                if own and isinstance(error, SystemExit):
                    raise
                answers.put(pack(Answer(ticket, None, _compat.wrap_exception(worker_id)), False))
            if is_first and (changes != () or not state):  # a process's first batch may open files
                with suppress(Exception):
                    state = DatasetState(spec.dataset, spec.collate_fn)
            is_first = False


def _buffer_pool() -> BufferPool | None:
    if not buffers.can_be_used():
        return None
    _compat.stack_with((pool := BufferPool()).stack)
    return pool


def _next_task(
    tasks: queue.SimpleQueue[bytes], answers: queue.SimpleQueue[Packed], pool: BufferPool | None
) -> bytes:
    if pool:
        try:
            return tasks.get(timeout=buffers.IDLE_S)
        except queue.Empty:
            pool.clear()
            answers.put(pack(None, True, pool))
    return tasks.get()


def _initialize(spec: WorkerSpec, worker_id: int, count: int) -> Any:
    """Returns the error of `worker_init_fn`, if any. The first worker then writes the keys."""
    seed = spec.base_seed + worker_id
    _compat.set_worker_info(_compat.worker_info(worker_id, count, seed, spec.dataset))
    try:
        if spec.worker_init_fn:
            spec.worker_init_fn(worker_id)
        return None
    except Exception:
        return _compat.wrap_exception(worker_id)
    finally:
        if not (worker_id or spec.keys[KEYS_BYTES]):
            spec.keys[:KEYS_BYTES] = RandomPositions().keys
            spec.keys[KEYS_BYTES] = 1


def _difference(expected: Set[tuple[str, str]], found: Set[tuple[str, str]]) -> str | None:
    if names := sorted(name for name, _ in expected ^ found):
        return f"imports the script again, and lacks what it has set since ({names[-1] or 'dtype'})"
    return None


def _read(channel: Connection, tasks: queue.SimpleQueue[bytes], stopped: threading.Event) -> None:
    """Empties the pipe at once, so that the training process never waits to write to it."""
    parent, poller = os.getppid(), select.poll()
    poller.register(channel, select.POLLIN)
    with suppress(EOFError, OSError):
        while os.getppid() == parent:
            if poller.poll(_PARENT_CHECK_MS):
                tasks.put(channel.recv_bytes())
    stopped.set()
    tasks.put(b"")


def _write(handoff: Handoff, answers: queue.SimpleQueue[Packed]) -> None:
    with suppress(OSError):
        while True:
            handoff.send(answers.get())
