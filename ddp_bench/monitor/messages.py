"""What the job's processes tell `ddp-bench run`, as small files in the folder that they share."""

from __future__ import annotations

import os
import pickle
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ddp_bench.files import write_whole
from ddp_bench.monitor.periods import Period, SettingsValues
from ddp_bench.schema.loader_spec import LoaderSpec

if TYPE_CHECKING:
    from ddp_bench.schema.settings import Settings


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


@dataclass(frozen=True)
class SettingsChanged:
    at: float  # time.monotonic()
    settings: Settings
    reason: str


@dataclass(frozen=True)
class TunerAdvice:
    settings: Settings
    note: str | None


@dataclass(frozen=True)
class StepsReached:
    """The process is exiting because of `--steps`."""


Content = LoaderFacts | Period | SettingsChanged | TunerAdvice | StepsReached


@dataclass(frozen=True)
class Message:
    pid: int
    loader: str
    content: Content


def send(folder: Path, loader: str, content: Content) -> None:
    path = folder / f"{time.monotonic_ns():020}-{os.getpid()}.message"
    write_whole(path, pickle.dumps(Message(os.getpid(), loader, content)), sync=False)


def receive(folder: Path) -> Iterator[Message]:
    """Removes the messages that have come, and yields them in the order sent."""
    for path in sorted(folder.glob("[0-9]*.message")):
        data = path.read_bytes()
        path.unlink()
        yield pickle.loads(data)
