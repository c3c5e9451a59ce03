"""Runs the dataset probe beside the training, and says what its findings rule out."""

import contextlib
import os
import statistics
import time
import weakref
from typing import Any

from ddp_bench.data import loaders
from ddp_bench.data.probe import probe
from ddp_bench.process.isolate import Child
from ddp_bench.schema.loader_spec import DatasetFacts
from ddp_bench.training.adaptive.snapshot import StateDigest, snapshot

_PATIENCE_S = 3.0
_LIMIT_S = 30.0


def dataset_snapshot(loader: loaders.Loader) -> StateDigest:
    """Of all that a worker copies when it starts."""
    return snapshot(loader.dataset, loader.collate_fn, loader.worker_init_fn)


class DatasetCheck:
    """Begins at once, in a fork. `facts` is None until `finished` has returned True."""

    def __init__(self, loader: loaders.Loader) -> None:
        self.structure = dataset_snapshot(loader).structure
        self.facts: DatasetFacts | None = None
        self._batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", 0) or 1
        self._deadline = time.monotonic() + _LIMIT_S
        self._child = Child(lambda channel: _send_facts(loader, channel))
        self._close = weakref.finalize(self, _close_child, self._child, os.getpid())

    def finished(self, wait: bool = False) -> bool:
        left_s = max(0.0, self._deadline - time.monotonic())
        if self.facts is None and (self._child.channel.poll(wait * left_s) or wait or not left_s):
            self.facts = DatasetFacts(fork_problem="Reading it in a forked process did not finish.")
            with contextlib.suppress(EOFError, OSError):
                if self._child.channel.poll():
                    self.facts = self._child.channel.recv()
            self._close()
        return self.facts is not None

    def objection(self) -> str | None:
        """Why another number of workers could change the data, as a sentence."""
        if (facts := self.facts) is None:
            return "The dataset has not been checked yet."
        if facts.fork_problem:
            return facts.fork_problem
        if opened := facts.shared_file or next(iter(facts.handles), None):
            return (
                f"The dataset reads through an open handle ({opened}), which workers would share. "
                "Open it on first use in each process."
            )
        repeats = facts.repeats_each_epoch or facts.repeats_in_workers
        if source := facts.worker_state or repeats or facts.unverified_generator:
            return (
                f"The dataset has a generator or state of its own ({source}), so a sample depends "
                "on which process reads it. Draw from the global generators instead."
            )
        if facts.caches or facts.retained_bytes:
            return "The dataset keeps what it reads, and new workers would start without that."
        return None

    @property
    def batch_s(self) -> float:
        """A rough time for one batch; 0 if no sample was read."""
        read_s = self.facts.read_s if self.facts else ()
        return statistics.median(read_s[1:] or read_s) * self._batch_size if read_s else 0.0

    @property
    def batch_bytes(self) -> int:
        return self.facts.sample_bytes * self._batch_size if self.facts else 0


def _send_facts(loader: loaders.Loader, channel: Any) -> None:
    try:
        facts = probe(loader, _PATIENCE_S)
    except Exception as error:
        facts = DatasetFacts(fork_problem=f"The dataset could not be checked ({error!r}).")
    channel.send(facts)


def _close_child(child: Child, parent: int) -> None:
    if os.getpid() == parent:
        child.close()
