"""Checks a dataset inside a running job, before its workers are changed."""

import io
import multiprocessing
import socket
import sys
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from ddp_bench import _compat
from ddp_bench.data import loaders
from ddp_bench.data.probe import has_threads, probe_in_job
from ddp_bench.data.state import DatasetState
from ddp_bench.process.signals import raised_by_handler
from ddp_bench.schema.loader_spec import DatasetFacts
from ddp_bench.training.adaptive.worker_loop import WorkerSpec

_SHARED = ("queues", "connection", "managers", "sharedctypes", "synchronize")  # of multiprocessing


@dataclass(frozen=True)
class DatasetCheck:
    structure: set[tuple[str, type]]  # of the dataset that was checked
    facts: DatasetFacts

    @property
    def objection(self) -> str | None:
        """Why another number of workers could change the data, as a sentence."""
        facts = self.facts
        if facts.fork_problem:
            return facts.fork_problem
        if opened := facts.shared_file or next(iter(facts.handles), None):
            return f"The dataset holds something open ({opened}), which workers would share."
        repeats = facts.repeats_each_epoch or facts.repeats_in_workers
        if source := facts.worker_state or repeats or facts.unverified_generator:
            return (
                f"The dataset has a generator or state of its own ({source}), so a batch depends "
                "on which process makes it."
            )
        if facts.caches or facts.retained_bytes:
            return "The dataset keeps what it reads, and new workers would start without that."
        if facts.error or not facts.reread_s:
            return f"The dataset could not be read in another process ({facts.error or 'it died'})."
        return None


def check_dataset(spec: WorkerSpec, start_method: str, batches: list[Any]) -> DatasetCheck:
    """Reads the first few samples of `batches` in other processes, and waits for them to finish."""
    structure: set[tuple[str, type]] = set()
    try:
        structure = (state := DatasetState(spec.dataset, spec.collate_fn)).structure
        if not spec.own_workers and (handle := _used_by_script(state)):
            return DatasetCheck(structure, DatasetFacts(handles=(handle,)))
        loader: loaders.Loader = DataLoader.__new__(DataLoader)  # the script's sampler is left out
        vars(loader).update(
            {_compat.LOADER_CONTEXT: multiprocessing.get_context(start_method)},
            dataset=spec.dataset,
            collate_fn=spec.collate_fn,
            worker_init_fn=spec.worker_init_fn,
            num_workers=spec.own_workers,
            sampler=batches,
            batch_sampler=batches if spec.batched else None,
        )
        return DatasetCheck(structure, probe_in_job(loader))
    except Exception as error:
        if raised_by_handler(error):
            raise
        return DatasetCheck(structure, DatasetFacts(error=repr(error)))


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
