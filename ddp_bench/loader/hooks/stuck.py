"""A process that stays at one batch tells `run` where it is, in a file of their shared folder."""

import os
import pickle
import reprlib
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from ddp_bench.base.files import write_whole
from ddp_bench.base.process.injection import exchange_folder
from ddp_bench.base.records.stacks import Stuck
from ddp_bench.base.suppression import suppress
from ddp_bench.loader.hooks.sites import site_of

_FRAMES = 12  # the most that a report of a stuck process shows
_INDICES = 1024  # and the most indices of its batch


def report_stuck(worker: int | None, indices: Any, since: float, frame: FrameType) -> None:
    """Writes where this process is, for the batch of `indices` that it began at `since`."""
    stack = "".join(traceback.format_stack(frame, _FRAMES))
    stuck = Stuck(os.getpid(), worker, since, _listed(indices), stack, site_of(frame))
    with suppress(OSError):
        write_whole(exchange_folder() / f"{stuck.pid}.stuck", pickle.dumps(stuck), sync=False)


def read_stuck(folder: Path) -> Iterator[Stuck]:
    """Removes the reports that have come."""
    for path in folder.glob("[0-9]*.stuck"):
        data = path.read_bytes()
        path.unlink()
        yield pickle.loads(data)


def _listed(indices: Any) -> str | None:
    """The indices as short text. None for a stream, whose indices are all None."""
    if indices is None or (type(indices) is list and all(each is None for each in indices)):
        return None
    short = reprlib.Repr()
    short.maxlist = _INDICES
    return short.repr(indices)
