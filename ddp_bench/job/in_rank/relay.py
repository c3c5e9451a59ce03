"""Brings the figures of a job's other nodes to the `run` around rank 0, through the `mailbox`.

Rank 0's bulletin names its `run`. Each other rank's letter is a `RankNote`. It holds the rank's
sums so far, unless that rank is under the same `run`, which sees its figures anyway.
"""

from __future__ import annotations

import os
import pickle
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from ddp_bench.base.files import write_whole
from ddp_bench.job.in_rank.mailbox import Mailbox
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

_USUAL_PAUSE_S = 4.0
_PAUSE_AT_EPOCH_END_S = 0.5  # the job may end soon after, so those figures go out promptly
_NOTES_A_SECOND = 64  # over all ranks, since rank 0 may serve the store and must read them all
_MOST_LOADERS = 8  # a note holds the latest so many
_MOST_SETTINGS = 3  # and the latest so many settings of each


class Relay:
    """The mailbox's topic for `run`. `mailbox.Topic` describes its methods.

    `flush_monitors` has the loaders `add` all that they have.
    """

    name = "run"
    most_writers = sys.maxsize

    def __init__(self, box: Mailbox, folder: Path, flush_monitors: Callable[[], None]) -> None:
        self._box = box
        self._folder = folder
        self._flush_monitors = flush_monitors
        self._run = run_id(folder)
        self._process = uuid.uuid4().hex
        self._began = time.monotonic()
        self._leading_run: str | None = None  # the one around rank 0, once its bulletin has come
        self._gathered: dict[int, RankNote] = {}  # on rank 0

        # The loaders' threads add to these, under the lock.
        self._lock = threading.Lock()
        self._loaders: dict[str, LoaderNote] = {}
        self._at_epoch_end = False
        self._pickled: bytes | None = None  # None while there are changes that were not posted

    def add(self, name: str, facts: LoaderFacts, period: Period | LateSteps) -> None:
        """Adds a loader's latest figures to this rank's sums, if another `run` needs them."""
        if not self._is_needed:
            return
        with self._lock:
            known = name in self._loaders and period.values in self._loaders[name].tallies
            if isinstance(period, LateSteps) and not known:
                return
            # Each is removed and added again, so that the latest comes last.
            tallies = self._loaders.pop(name, LoaderNote(facts, {})).tallies
            tally = tallies[period.values] = tallies.pop(period.values, RankTally())
            tally.add(period)
            self._loaders[name] = LoaderNote(facts, tallies)
            self._pickled = None
            self._at_epoch_end = isinstance(period, LateSteps) or period.ends_epoch
        self._box.wake()

    def flush(self) -> None:
        if self._is_needed:
            self._flush_monitors()

    def pause_s(self) -> float:
        is_urgent = self._at_epoch_end and self._pickled is None
        pause_s = _PAUSE_AT_EPOCH_END_S if is_urgent else _USUAL_PAUSE_S
        if self._box.store_keeps_old_values:
            pause_s = max(pause_s, (time.monotonic() - self._began) / 10)
        return max(pause_s, self._box.world_size / _NOTES_A_SECOND)

    def bulletin(self) -> bytes:
        where = f"{socket.gethostname()}, under {os.environ.get('DDP_BENCH_OUT')}"
        return f"{self._run}\n{where}".encode(errors="replace")

    def read_bulletin(self, bulletin: bytes) -> None:
        self._leading_run, _, where = bulletin.decode().partition("\n")
        if self._leading_run == self._run:
            (self._folder / WHOLE_FILE).unlink(missing_ok=True)
        else:
            write_whole(self._folder / WHOLE_FILE, where, sync=False)

    def letter(self, is_last: bool) -> bytes:
        return self._note(is_last).to_bytes()

    def read_letters(self, letters: dict[int, bytes]) -> None:
        """Hands the latest notes to our `run`."""
        own = self._note(is_last=False)
        if not letters and self._gathered.get(0) == own:
            return
        (self._folder / WHOLE_FILE).unlink(missing_ok=True)  # rank 0 may have moved to this node
        notes = self._gathered | {rank: RankNote.from_bytes(data) for rank, data in letters.items()}
        self._gathered = {n: note for n, note in notes.items() if note.world_size == own.world_size}
        self._gathered[0] = own
        write_whole(self._folder / NOTES_FILE, pickle.dumps(self._gathered), sync=False)

    def awaits_letters(self) -> bool:
        return any(note.run != self._run and not note.is_last for note in self._gathered.values())

    @property
    def _is_needed(self) -> bool:
        """Whether this rank is under another `run` than rank 0, which so cannot see its figures."""
        return self._box.rank > 0 and self._leading_run != self._run

    def _note(self, is_last: bool) -> RankNote:
        """This rank's note. Its sums are pickled again only when they have changed."""
        with self._lock:
            if self._pickled is None:
                self._pickled = pickle.dumps(self._latest_sums())
            return RankNote(
                run=self._run,
                process=self._process,
                world_size=self._box.world_size,
                is_last=is_last,
                at_epoch_end=self._at_epoch_end,
                loaders=self._pickled,
            )

    def _latest_sums(self) -> dict[str, LoaderNote]:
        sums = {}
        for name, (facts, tallies) in list(self._loaders.items())[-_MOST_LOADERS:]:
            latest = list(tallies.items())[-_MOST_SETTINGS:]
            sums[name] = LoaderNote(facts, {values: tally.brief() for values, tally in latest})
        return sums
