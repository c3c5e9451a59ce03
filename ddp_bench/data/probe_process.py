"""Runs one `ProbeWorker` in a disposable process, and watches it for a deadlock."""

import contextlib
import multiprocessing
import pickle
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ddp_bench.data import loaders
from ddp_bench.data.probe_worker import ProbeWorker, Read
from ddp_bench.process import starting
from ddp_bench.process.deadlock import waits_for_own_threads
from ddp_bench.process.frozen import Frozen
from ddp_bench.process.isolate import Child
from ddp_bench.process.signals import suppress

_POLL_S, _DEADLOCK_S, _TIMED_DEADLOCK_S = 0.05, 0.4, 1.2
_SPAWN_S = 20.0  # for a new interpreter to import the script


@dataclass
class ProbeOutcome:
    """What the process sent before it ended or time ran out."""

    first: list[Read] = field(default_factory=list)
    second: list[Read] = field(default_factory=list)
    error: str | None = None
    deadlocked: bool = False
    pickled_bytes: int = 0  # of the dataset, where the process was given a copy


def run_worker(worker: ProbeWorker, patience_s: float, has_threads: bool = False) -> ProbeOutcome:
    """With `has_threads`, a wait that polls with a timeout also counts as a deadlock."""
    outcome = ProbeOutcome()
    start = _spawned(worker, outcome) if loaders.asks_for_spawn(worker.loader) else _forked(worker)
    with start as (pid, channel), suppress(EOFError, OSError):
        if not channel.poll(None if worker.in_job else _SPAWN_S):
            return outcome
        watchdog = channel.recv()
        began = running_at = time.monotonic()
        while (now := time.monotonic()) < began + patience_s or running_at < now - 2 * _POLL_S:
            if channel.poll(_POLL_S):
                message, running_at = channel.recv(), time.monotonic()
                if not isinstance(message, Read):
                    outcome.error = message
                    break
                (outcome.second if message.again else outcome.first).append(message)
            elif not waits_for_own_threads(pid, watchdog, timed=has_threads):
                running_at = time.monotonic()
            elif now - running_at > (
                _DEADLOCK_S if waits_for_own_threads(pid, watchdog) else _TIMED_DEADLOCK_S
            ):
                outcome.deadlocked = True
                break
    return outcome


@contextlib.contextmanager
def _forked(worker: ProbeWorker) -> Iterator[tuple[int, Any]]:
    with contextlib.closing(Child(worker)) as child:
        yield child.pid, child.channel


@contextlib.contextmanager
def _spawned(worker: ProbeWorker, outcome: ProbeOutcome) -> Iterator[tuple[int, Any]]:
    """The channel of a process that could not start is at its end."""
    target: Any = worker
    if worker.stands_for_rank:
        target = Frozen(worker, copy_tensors=True)
        outcome.pickled_bytes = target.size
    ours, theirs = multiprocessing.Pipe()
    context: Any = multiprocessing.get_context(loaders.start_method(worker.loader))
    process = context.Process(target=target, args=(theirs,))
    # What cannot be pickled may be the sampler, which real workers are never sent.
    with theirs, suppress(pickle.PicklingError, AttributeError, TypeError):
        starting.start(process)
    try:
        yield process.pid or 0, ours
    finally:
        ours.close()
        if process.pid:
            process.kill()
            process.join()
        process.close()
