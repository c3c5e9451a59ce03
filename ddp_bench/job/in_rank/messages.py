"""What the job's processes tell `ddp-bench run`, as small files in the folder that they share."""

from __future__ import annotations

import os
import pickle
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ddp_bench.base.files import write_whole
from ddp_bench.base.records.loader_spec import LoaderSpec
from ddp_bench.job.in_rank.periods import LateSteps, Period, SettingsValues
from ddp_bench.job.in_rank.rank_tally import RankTally

if TYPE_CHECKING:
    from ddp_bench.base.records.history import CacheUse
    from ddp_bench.base.records.settings import Settings


@dataclass(frozen=True)
class LoaderFacts:
    """Describes one rank's loader. It is sent before any other message about it."""

    rank: int
    world_size: int
    spec: LoaderSpec
    gpu_uuid: str | None
    dataset: str  # its class
    values: SettingsValues  # the script's own
    batch_size: int | None
    in_background: bool  # a thread other than the main one reads it
    label: str | None = None  # for people; see `LoaderNames.label`
    framework: str | None = None


@dataclass(frozen=True)
class SettingsChanged:
    """The tuner has given the loader other settings."""

    at: float  # time.monotonic()
    settings: Settings
    reason: str


class Suggestion(NamedTuple):
    """A setting that the tuner predicts to be faster, and may not try in the running job."""

    settings: Settings
    gain: float
    condition: str  # how to take it, such as "with --min-workers 2"; empty for a plain edit

    def __str__(self) -> str:
        advice = f"Set it {self.condition or 'in the script'}."
        return f"Predicted: {self.settings} would be {self.gain:.2g}x as fast. {advice}"


@dataclass(frozen=True)
class TunerAdvice:
    """What the tuner has concluded about a loader so far."""

    settings: Settings | None  # to write into the script; None if it has not tuned the loader
    note: str | None  # what it has left alone, and why
    suggestions: tuple[Suggestion, ...] = ()


@dataclass(frozen=True)
class CacheUsed:
    """How the node's decoded cache stands."""

    use: CacheUse


@dataclass(frozen=True)
class StepsReached:
    """The process is exiting because of `--steps`."""


class LoaderNote(NamedTuple):
    """One rank's sums for one loader, as it sends them to the `run` of another node."""

    facts: LoaderFacts
    tallies: dict[SettingsValues, RankTally]  # the one in use comes last


class RankNote(NamedTuple):
    """A rank's letter to rank 0 about all its loaders. See `relay`."""

    run: str  # the `run_id` of the `run` around it
    process: str  # a restarted rank has another
    world_size: int
    is_last: bool
    at_epoch_end: bool  # the rank was between epochs, so it had no batches that are not in it
    loaders: bytes  # a pickled `LoaderNote` for each name, which only `run` itself opens

    def to_bytes(self) -> bytes:
        return pickle.dumps(tuple(self))

    @classmethod
    def from_bytes(cls, data: bytes) -> RankNote:
        return cls(*pickle.loads(data))


NOTES_FILE = "notes"  # in the folder of rank 0: a `RankNote` for each rank
WHOLE_FILE = "whole"  # in the other folders: where the `run` of rank 0 stores the job's figures
MATCHED_FILE = "matched"  # it exists once `--min-workers` has applied to some loader


def run_id(folder: Path) -> str:
    """Tells the `run` commands of one job apart, also where several are on one host."""
    return f"{socket.gethostname()} {folder.name}"


Content = (
    LoaderFacts | Period | LateSteps | SettingsChanged | TunerAdvice | CacheUsed | StepsReached
)


@dataclass(frozen=True)
class Message:
    """One message, with the process that sent it and the name of the loader that it is about."""

    pid: int
    loader: str
    content: Content


def send(folder: Path, loader: str, content: Content) -> None:
    """Leaves a message in the folder, under a name that sorts by time."""
    path = folder / f"{time.monotonic_ns():020}-{os.getpid()}.message"
    write_whole(path, pickle.dumps(Message(os.getpid(), loader, content)), sync=False)


def receive(folder: Path) -> Iterator[Message]:
    """Removes the messages that have come, and yields them in the order sent."""
    for path in sorted(folder.glob("[0-9]*.message")):
        data = path.read_bytes()
        path.unlink()
        yield pickle.loads(data)
