"""Brings every rank's figures to the `run` around rank 0, through the process group's store.

Each rank keeps one note there, which holds its sums so far and replaces its last. So a lost note
loses nothing, and the store does not grow. Only a thread of ours uses the store, and it ends as
soon as it finds that this rank's `run` sees all that it would bring.
"""

from __future__ import annotations

import os
import pickle
import socket
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from ddp_bench.base.files import write_whole
from ddp_bench.base.suppression import suppress
from ddp_bench.job.in_rank.messages import (
    NOTES_FILE,
    WHOLE_FILE,
    LoaderFacts,
    LoaderNote,
    RankNote,
    run_id,
)
from ddp_bench.job.in_rank.periods import LateSteps, Period
from ddp_bench.job.in_rank.rank_tally import RankTally

_PREFIX = "ddp_bench/run/"
_FIRST_S, _EVERY_S = 1.0, 4.0
_NOTES_A_SECOND = 64  # over all ranks, since rank 0 may serve the store
_GATHERING_DUTY = 0.003  # of rank 0's time
_LAST_NOTES_S = 2.0  # that rank 0 waits for them, once its training is over
_MOST_LOADERS, _MOST_SETTINGS = 8, 3  # in a note: the latest


class _Place(NamedTuple):
    """Of the `run` around rank 0."""

    run: str
    where: str


class Notes:
    """This process's sums, which last from one process group to the next."""

    def __init__(self) -> None:
        self.process, self.changes = uuid.uuid4().hex, 0
        self._loaders: dict[str, LoaderNote] = {}
        self._lock = threading.Lock()

    def add(self, name: str, facts: LoaderFacts, period: Period | LateSteps) -> None:
        with self._lock:
            known = name in self._loaders and period.values in self._loaders[name].tallies
            if isinstance(period, LateSteps) and not known:
                return
            tallies = self._loaders.pop(name, LoaderNote(facts, {})).tallies
            tally = tallies[period.values] = tallies.pop(period.values, RankTally())
            tally.add(period)
            self._loaders[name] = LoaderNote(facts, tallies)
            self.changes += 1

    def pickled(self) -> bytes:
        with self._lock:
            loaders = {}
            for name, (facts, tallies) in list(self._loaders.items())[-_MOST_LOADERS:]:
                latest = list(tallies.items())[-_MOST_SETTINGS:]
                loaders[name] = LoaderNote(facts, {key: tally.brief() for key, tally in latest})
            return pickle.dumps(loaders)


class Relay:
    """Lasts as long as one process group. A store that fails ends it, silently."""

    def __init__(self, store: Any, rank: int, world_size: int, folder: Path, notes: Notes) -> None:
        self._store, self._rank, self._world_size = store, rank, world_size
        self._folder, self._notes, self._run = folder, notes, run_id(folder)
        self._ended = threading.Event()
        self._gathered: dict[int, RankNote] = {}
        self._posted = notes.changes
        self._thread = threading.Thread(target=self._work, name="ddp-bench", daemon=True)
        self._thread.start()

    @property
    def is_needed(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        """Posts the last note, or gathers those of the others, and lets go of the store."""
        self._ended.set()
        self._thread.join(2 * _LAST_NOTES_S)

    def gather(self) -> None:
        """Hands the latest notes to our `run`. It never asks for a key that is not there."""
        listed = {int(rank) for rank in self._store.get(_PREFIX + "ranks").split()}
        ranks = [rank for rank in listed if rank < self._world_size]
        values = self._store.multi_get([f"{_PREFIX}note/{rank}" for rank in ranks])
        notes = zip(ranks, map(RankNote.from_bytes, values), strict=True)
        self._gathered |= {n: note for n, note in notes if note.world_size == self._world_size}
        write_whole(self._folder / NOTES_FILE, pickle.dumps(self._gathered), sync=False)

    def _work(self) -> None:
        with suppress(Exception):  # `run` reports the ranks that it did not hear from
            is_new = not self._store.check([f"{_PREFIX}note/{self._rank}"])
            self._post(is_last=False)
            if is_new:
                self._store.append(_PREFIX + "ranks", f"{self._rank} ")
            if self._rank:
                self._keep_posting()
            else:
                self._keep_gathering()
        self._store = None

    def _post(self, is_last: bool) -> None:
        notes, self._posted = self._notes, self._notes.changes
        note = RankNote(self._run, notes.process, self._world_size, is_last, notes.pickled())
        self._store.set(f"{_PREFIX}note/{self._rank}", note.to_bytes())

    def _keep_posting(self) -> None:
        place: _Place | None = None

        def post(is_last: bool) -> bool:
            nonlocal place
            if not place and self._store.check([_PREFIX + "place"]):
                place = _Place(*self._store.get(_PREFIX + "place").decode().split("\n", 1))
                if place.run == self._run:
                    return False
                write_whole(self._folder / WHOLE_FILE, place.where, sync=False)
            if place and (is_last or self._posted != self._notes.changes):
                self._post(is_last)
            return True

        self._repeat(post)

    def _keep_gathering(self) -> None:
        (self._folder / WHOLE_FILE).unlink(missing_ok=True)  # rank 0 may have moved here
        where = f"{socket.gethostname()}, under {os.environ.get('DDP_BENCH_OUT')}"
        self._store.set(_PREFIX + "place", f"{self._run}\n{where}".encode(errors="replace"))

        def gather(is_last: bool) -> bool:
            self.gather()
            ours = sum(note.run == self._run for note in self._gathered.values())
            return ours < self._world_size

        self._repeat(gather)
        deadline = time.monotonic() + _LAST_NOTES_S
        while time.monotonic() < deadline and any(
            note.run != self._run and not note.is_last for note in self._gathered.values()
        ):
            time.sleep(0.1)
            self.gather()

    def _repeat(self, action: Callable[[bool], bool]) -> None:
        """Every few seconds and once more at the end, unless it returns false."""
        started, pause_s, ended = time.monotonic(), _FIRST_S, False
        while not ended:
            ended, began = self._ended.wait(pause_s), time.monotonic()
            if not action(ended):
                return
            pause_s = interval_s(self._world_size)
            if not self._rank:
                pause_s = max(pause_s, min(60.0, (time.monotonic() - began) / _GATHERING_DUTY))
            if _keeps_old_values(self._store):
                pause_s = max(pause_s, (began - started) / 10)


def interval_s(world_size: int) -> float:
    """From one of a rank's notes to the next."""
    return max(_EVERY_S, world_size / _NOTES_A_SECOND)


def _keeps_old_values(store: Any) -> bool:
    """A FileStore appends each new value to its file."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return isinstance(store, dist.FileStore)
