"""Checks a dataset inside a running job, before its workers are changed."""

import io
import math
import multiprocessing
import socket
import sys
from dataclasses import replace
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from ddp_bench.base import _compat
from ddp_bench.base.records.loader_spec import DatasetFacts
from ddp_bench.base.signals import raised_by_handler
from ddp_bench.loader.inspection import loaders
from ddp_bench.loader.safety.probe import has_threads, probe
from ddp_bench.loader.safety.state import DatasetState

_SHARED = ("queues", "connection", "managers", "sharedctypes", "synchronize")  # of multiprocessing


class DatasetCheck(NamedTuple):
    structure: set[tuple[str, type]]  # of the dataset that was checked
    facts: DatasetFacts


def check_dataset(
    batches: list[Any], batched: bool, start_method: str, **attributes: Any
) -> DatasetCheck:
    """Reads the first few samples of `batches` in other processes, and waits for them to finish.
    `attributes` are the loader's dataset, collate_fn, worker_init_fn and num_workers."""
    structure: set[tuple[str, type]] = set()
    loader: loaders.Loader = DataLoader.__new__(DataLoader)  # the script's sampler is left out
    attributes[_compat.LOADER_CONTEXT] = multiprocessing.get_context(start_method)
    vars(loader).update(attributes, sampler=batches, batch_sampler=batches if batched else None)
    try:
        structure = (state := DatasetState(loader.dataset, loader.collate_fn)).structure
        if not loader.num_workers and (handle := _used_by_script(state)):
            return DatasetCheck(structure, DatasetFacts(handles=(handle,)))
        facts = probe(loader, patience_s=math.inf, spawn=True, in_job=True)
    except Exception as error:
        if raised_by_handler(error):
            raise
        facts = DatasetFacts(error=repr(error))
    read = facts.reread_s or facts.error
    return DatasetCheck(structure, facts if read else replace(facts, error="it did not finish"))


def _used_by_script(state: DatasetState) -> str | None:
    """Something through which reading a sample may reach the script, which would notice a read
    that came early or twice, or a lock that a dead worker had kept."""
    for path, part in state.objects:
        kind = type(part)
        library, _, module = str(kind.__module__).partition(".")
        if issubclass(kind, io.IOBase):
            found = not part.closed and part not in (sys.stdout, sys.stderr)
            found = found and (part.writable() or not part.seekable())
        else:
            shared = library == "multiprocessing" and module in _SHARED
            found = shared or library == "queue" or issubclass(kind, socket.socket)
        if found or has_threads(part):
            return f"{path.strip('.[]') or 'an entry'}, a {kind.__name__}"
    return None
