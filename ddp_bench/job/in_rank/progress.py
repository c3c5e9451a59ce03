"""Shows `run` whether a rank is waiting for a batch, in memory that they share.

It needs nothing of the rank meanwhile, so it works for one that hangs or is killed.
"""

import os
import struct
import uuid
from pathlib import Path
from typing import NamedTuple

# The three cells. `BatchRequest` says what each holds.
_CELLS = struct.Struct("3d")
ASKED, GAVE_UP, BATCHES = range(3)


class BatchRequest(NamedTuple):
    """One loader's latest request for a batch, as `run` reads it from outside the job."""

    pid: int
    loader: str
    asked_at: float  # time.monotonic(), if the batch has not come; or 0
    gave_up_at: float  # when an exception ended that wait; or 0
    batches: int


def progress_cells(folder: Path | None = None, loader: str = "") -> "memoryview[float]":
    """Makes the three cells that a rank writes for one loader.

    Without a folder nobody reads them.
    """
    if folder is None:
        return memoryview(bytearray(_CELLS.size)).cast("d")
    path = folder / f"{os.getpid()}-{uuid.uuid4().hex[:8]}.progress"
    path.write_bytes(bytes(_CELLS.size) + os.fsencode(loader))
    import torch  # unlike `mmap`, it keeps no descriptor open; `run` itself does without it

    cells = torch.from_file(str(path), True, _CELLS.size, dtype=torch.uint8, device="cpu")
    return cells.numpy().data.cast("d")


def read_progress(folder: Path) -> list[BatchRequest]:
    """Reads the cells of every loader in the job. A file's name begins with its process's pid."""
    found = []
    for path in folder.glob("*.progress"):
        data = path.read_bytes()
        if name := data[_CELLS.size :]:  # empty while the file is being written
            asked_at, gave_up_at, batches = _CELLS.unpack_from(data)
            pid = int(path.name.partition("-")[0])
            found.append(BatchRequest(pid, os.fsdecode(name), asked_at, gave_up_at, int(batches)))
    return found
