"""Notices a batch that does not come, and says where it is stuck while the job still waits."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from ddp_bench.base import units
from ddp_bench.base.process.heartbeat import stack_of
from ddp_bench.base.records.stacks import Stuck
from ddp_bench.base.suppression import suppress
from ddp_bench.job.collector.loader_record import LoaderRecord
from ddp_bench.job.in_rank.progress import BatchRequest, read_progress
from ddp_bench.loader.hooks.stack_sampler import STUCK_S, THREAD_NAME
from ddp_bench.loader.hooks.stuck import read_stuck

# A wait is a hang once it is this long, and so many times the longest wait that did end.
HANG_S = 60.0
_HANG_FACTOR = 20
_LEAST_OPEN_S = 2.0  # a shorter unfinished wait is an ordinary one, and is not counted
_UNEVEN_S = 10.0  # how long a rank may stay in one step after another has run out of batches
_GIL_LOOKS = 25  # the looks at a thread before concluding that it waits for the GIL
_SUSPENDED_S = 10.0  # so long between two polls means that the job was stopped, as by Ctrl-Z


@dataclass
class _Wait:
    """One rank's wait for one batch."""

    asked_at: float  # the time.monotonic() of the request
    seconds: float = 0.0
    stuck: Stuck | None = None  # where the batch is held up, once that is known
    told: bool = False  # it has been reported as a hang


class HangWatch:
    """Follows each rank's wait for its next batch. `say` gets the lines that report a hang."""

    def __init__(self, folder: Path, say: Callable[[str], None]) -> None:
        self._folder = folder
        self._say = say
        self._waits: dict[tuple[int, str], _Wait] = {}
        self._stuck: dict[int, Stuck] = {}  # by pid
        self._heard_at: dict[int, float] = {}
        self._polled_at = time.monotonic()
        self.batches = 0  # the most that any loader has given

    def poll(self, records: dict[str, LoaderRecord]) -> None:
        """Reads each rank's progress, reports any hang, and gives the records their open waits."""
        now = time.monotonic()
        before = self._polled_at
        self._polled_at = time.monotonic()
        for stuck in read_stuck(self._folder):
            self._stuck[stuck.pid] = stuck
            self._heard_at[stuck.pid] = now
        # A process that is still stuck says so again every STUCK_S, so older reports are stale.
        for pid in [pid for pid, at in self._heard_at.items() if at < now - 3 * STUCK_S]:
            del self._stuck[pid], self._heard_at[pid]
        progress = read_progress(self._folder)
        for name, each in records.items():
            self._look_for_uneven_ranks(each, [seen for seen in progress if seen.loader == name])
        for seen in progress:
            self.batches = max(self.batches, seen.batches)
            wait = self._waits.get((seen.pid, seen.loader))
            if not wait or wait.asked_at != seen.asked_at:
                wait = self._waits[seen.pid, seen.loader] = _Wait(seen.asked_at)
            record = records.get(seen.loader)
            if seen.asked_at and seen.gave_up_at:
                wait.seconds = seen.gave_up_at - seen.asked_at
            elif seen.asked_at and now - before < _SUSPENDED_S and _is_running(seen.pid):
                wait.seconds += now - max(before, seen.asked_at)
                self._follow(seen, wait, record)
            if record:
                counted_s = wait.seconds if wait.seconds > _LEAST_OPEN_S else 0.0
                record.set_open_wait(seen.pid, counted_s, wait.stuck)

    def _look_for_uneven_ranks(self, record: LoaderRecord, ranks: list[BatchRequest]) -> None:
        """Reports a rank that waits in a step for another rank whose epoch has already ended."""
        ranks = [seen for seen in ranks if seen.pid in record.ranks_by_pid]
        ended = [seen for seen in ranks if seen.asked_at and seen.gave_up_at == seen.asked_at]
        stepping = [seen for seen in ranks if not seen.asked_at]
        if not (ended and stepping and record.trains and record.first_facts.world_size > 1):
            record.uneven_ranks = None
            return
        out = min(ended, key=lambda request: request.batches)
        left = max(stepping, key=lambda request: request.batches)
        # A rank that goes on alone, as under `model.join()`, soon has more than one batch more.
        if left.batches != out.batches + 1:
            record.uneven_ranks = None
            return
        is_certain = time.monotonic() - out.asked_at > _UNEVEN_S or not _is_running(left.pid)
        if record.uneven_ranks or not is_certain:
            return
        record.uneven_ranks = (
            f"The ranks have unequal numbers of batches: rank {record.ranks_by_pid[out.pid]} ran "
            f"out after {out.batches:,}, and rank {record.ranks_by_pid[left.pid]} waits for it in "
            "the next step. Give every rank as many batches, or run the loop under model.join()."
        )
        self._say(f"ddp-bench: {record.label}: {record.uneven_ranks}")

    def _follow(self, seen: BatchRequest, wait: _Wait, record: LoaderRecord | None) -> None:
        """Finds where a long wait is stuck, and reports it once when it has become a hang."""
        if wait.told or wait.seconds < STUCK_S:
            return
        slowest_s = record.longest_wait_s if record else 0.0
        hung = wait.seconds > max(HANG_S, _HANG_FACTOR * slowest_s)
        if not hung and (wait.stuck or not self._stuck):
            return
        family = _family(seen.pid)
        reports = [self._stuck[pid] for pid in family if pid in self._stuck]
        # A worker whose stream has ended never finishes that batch, and is at no site.
        workers = [stuck for stuck in reports if stuck.worker is not None and stuck.site]
        own = next((stuck for stuck in reports if stuck.pid == seen.pid), None)
        wait.stuck = min(workers, key=lambda stuck: stuck.since, default=None)
        if not wait.stuck and hung:
            wait.stuck = self._holding_the_gil(family, own)
        if not wait.stuck and own and (own.site or hung):
            wait.stuck = own
        if hung:
            wait.told = True
            rank = record.ranks_by_pid.get(seen.pid) if record else None
            loader = record.label if record else seen.loader
            for line in _message(seen, rank, loader, wait).splitlines():
                self._say(line)

    def _holding_the_gil(self, family: list[int], own: Stuck | None) -> Stuck | None:
        """Finds a process that has reported nothing because some call holds its GIL.

        Its sampler's thread cannot run. None of its stacks can change either, so it is safe for
        faulthandler to read them.
        """
        for pid in family:
            found = None if pid in self._stuck else _sampler_thread(pid)
            if found and _waits_for_gil(found[0]):
                stack = stack_of(found[0], self._folder / "stacks")
                return Stuck(pid, found[1], 0.0, own and own.indices, stack, None)
        return None


def _message(seen: BatchRequest, rank: int | None, loader: str, wait: _Wait) -> str:
    """The text that reports a hang, with the stack of the process that is stuck."""
    who = f"process {seen.pid}" if rank is None else f"rank {rank}"
    text = f"ddp-bench: {who} has waited {units.duration(wait.seconds)} for a batch of {loader}."
    if not (stuck := wait.stuck):
        return f"{text} No worker is making one, so they may be stuck in their start."
    if stuck.worker is None and stuck.since and not stuck.site:
        return f"{text} No worker is making one. The rank is at:\n{stuck.stack.rstrip()}"
    maker = (
        "The rank itself" if stuck.worker is None else f"Worker {stuck.worker} (pid {stuck.pid})"
    )
    # One that holds the GIL cannot send a finished batch either, so it may be at a later one.
    doing = " on the batch" if stuck.since else " with the GIL held, and owes the batch"
    indices = f"{doing} of indices {stuck.indices}" if stuck.indices else ""
    return f"{text} {maker} is stuck{indices}, at:\n{stuck.stack.rstrip()}"


def _is_running(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED)
    return False


def _family(pid: int) -> list[int]:
    """The pids of a rank's descendants, and its own last."""
    with suppress(psutil.Error):
        return [*(child.pid for child in psutil.Process(pid).children(recursive=True)), pid]
    return []


def _sampler_thread(pid: int) -> tuple[int, int | None] | None:
    """Finds our stack sampler in a process. Returns its thread id, and the worker's id if any."""
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            name = Path(f"/proc/{pid}/task/{thread}/comm").read_text().strip()
            if name.startswith(THREAD_NAME):
                worker = name.removeprefix(THREAD_NAME)
                return int(thread), int(worker) if worker else None
    return None


def _waits_for_gil(thread: int) -> bool:
    """Whether, in many looks, the sampler's thread is never back in its wait for a signal."""
    seen = set()
    for _ in range(_GIL_LOOKS):
        with suppress(OSError):
            seen.add(Path(f"/proc/{thread}/wchan").read_text())  # the kernel function it sleeps in
        time.sleep(0.02)
    return any("futex" in name for name in seen) and not any("sig" in name for name in seen)
