"""What each rank reports about its loader and its node, before any trial is run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ddp_bench.base.records.settings import Settings

# The names of two attributes that we put on a loader. They are keys in `vars(loader)`, so that they
# survive pickling.
OUR_COPY = "_ddp_bench_copy"  # we made this loader, so it is neither watched nor tuned
MARK = "_ddp_bench_adaptive"  # the arguments that `adaptive` was called with


@dataclass(frozen=True)
class RankInfo:
    """Where a rank runs."""

    host: str  # only compared, never stored
    node: int
    affinity: frozenset[int]
    cores: float
    memory_available: int
    shm_available: int
    granted_cores: float = 0.0  # what the process that started it may use
    quotas: tuple[tuple[str, float], ...] = ()  # each CPU quota that binds it: an id, and the cores


@dataclass(frozen=True)
class DatasetFacts:
    """What `safety.probe` learned by reading a few samples of the dataset in a child process.

    A text field describes a problem that was seen, and is None if there was none.
    """

    fork_problem: str | None = None  # why a fork cannot read it, and the remedy, as sentences
    error: str | None = None  # what reading raised, where the fork is not to blame
    handles: tuple[str, ...] = ()  # open things that a fork would use up; it was then not read
    shared_file: str | None = None  # read through a descriptor that workers would share
    read_s: tuple[float, ...] = ()  # a few samples' first reads; empty if none ended in time
    reread_s: tuple[float, ...] = ()  # their second reads, in the same process
    caches: bool = False  # reading fills a cache in the process, and a second read is much cheaper
    repeats_each_epoch: str | None = None  # a generator or state that new workers start over
    repeats_in_workers: str | None = None  # one that draws the same in every worker
    changes_itself: str | None = None  # the part that a watched job's own reading has changed
    most_workers: int | None = None  # of a stream that raises in a worker with no shard
    sample_bytes: int = 0
    unverified_generator: str | None = None  # one that it holds, and that the reads told nothing of
    mutator: str | None = None  # the user's code that can change it between epochs
    switch: str | None = None  # a weaker sign of that, such as a public flag
    copied_bytes: int = 0  # of the parent's pages, that a forked worker copies over an epoch
    grows: bool = False  # every read leaves memory allocated, as a buffer or a leak does
    retained_bytes: int = 0  # that each new sample leaves allocated in the process that reads it


@dataclass(frozen=True)
class LoaderSpec:
    """Describes one rank's loader: its size, its settings, and what limits the settings to try."""

    place: RankInfo
    own_settings: Settings | None = None  # None for a bare Dataset
    batch_size: int | None = None
    epoch_batches: int | None = None
    samples: int | None = None  # in the whole dataset
    stream: bool = False
    start_method: str = "fork"
    needs_workers: bool = False  # it has a timeout, or a multiprocessing context
    stale_epoch: bool = False  # it has a set_epoch that would not reach persistent workers
    saves_state: bool = False  # its place in the epoch, which fits one worker count only
    snapshot_every: int | None = None  # a StatefulDataLoader's `snapshot_every_n_steps`
    fetches_one_by_one: bool = False  # it is map-style and batched, and has no `__getitems__`
    fixed_settings: str | None = None  # why it ignores a change of settings, as a sentence
    asks_for_spawn: bool = False  # the user chose not to fork
    facts: DatasetFacts = DatasetFacts()
