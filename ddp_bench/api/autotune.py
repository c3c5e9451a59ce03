"""`autotune`: the best loader arguments, from inside a running job.

A cache hit has to be quick, so what only a real tuning needs is imported when there is one.
"""

from __future__ import annotations

import logging
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING, Any, SupportsIndex

from ddp_bench.engine.request import TuningRequest
from ddp_bench.executors.control_group import ControlGroup
from ddp_bench.store import cache as tuning_cache

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from ddp_bench.schema.run import Run

_log = logging.getLogger("ddp_bench")


class LoaderArguments(dict[str, Any]):
    """The four tunable arguments, with the evidence for them as `report`."""

    def __init__(self, settings: dict[str, Any], run: str) -> None:
        super().__init__(settings)
        self._run = run

    @cached_property
    def report(self) -> Run:
        """The record that `tune --json` prints. `print` shows it as `tune` does."""
        from ddp_bench.engine.autotuning import Report

        return Report.from_text(self._run)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # torch.save writes protocol 2, and torch.load refuses a call of dict, but not of this.
        plain = OrderedDict if int(protocol) <= 2 else dict
        return plain, (), None, None, iter(self.items())


def autotune(
    data: Any,
    *,
    step: Callable[[Any], Any] | None = None,
    step_time: float | str | None = None,
    restore: Any = (),
    budget: float | str = 60.0,
    max_memory: int | str | None = None,
    group: ProcessGroup | None = None,
    cache: bool = True,
    **loader_kwargs: Any,
) -> LoaderArguments:
    """Finds the best `num_workers`, `prefetch_factor`, `persistent_workers` and `pin_memory`.

    Call it on every rank: they measure at once and get the same answer. It reads the data only in
    child processes, and leaves this one as it was.

    Args:
        data: A Dataset, or a DataLoader, whose present settings are the baseline.
        step: The real training step, `step(batch)`. It is really run.
        step_time: Or its length in seconds. With neither, it tunes for the most samples/s.
        restore: What `step` changes, such as the model, optimizer and scaler: put back exactly.
        budget: A ceiling in seconds. It returns as soon as it knows.
        max_memory: Bytes for this node's loaders. Default: half of what is free.
        group: The ranks that load data together. Default: all.
        cache: Whether to use and keep this machine's earlier answer.
        **loader_kwargs: Any DataLoader argument. A tunable one is held fixed.

    Raises:
        ValueError: For bad input.
        RuntimeError: When the data cannot be read, or another rank fails, hangs or never calls.
    """
    began = time.monotonic()
    budget_s = TuningRequest.seconds(budget, "budget")
    with closing(ControlGroup.join(group, budget_s, "autotune")) as peers:
        request, keys = peers.agree(
            lambda: TuningRequest.of(data, step, step_time, restore, max_memory, loader_kwargs),
            lambda request: request.key() if cache else None,
            max(1.0, began + budget_s - time.monotonic()),
        )
        key = TuningRequest.joint_key(keys)
        entry = tuning_cache.recall(key) if key and not peers.rank else None
        entry = peers.gather(entry)[0]
        if not (cached := entry is not None):
            from ddp_bench.engine.autotuning import tune_live

            entry, settled = tune_live(request, peers, began + budget_s)
            if key and settled and not peers.rank:
                tuning_cache.remember(key, entry)
    assert entry is not None
    if not peers.rank:
        source = "from the cache" if cached else "tuned"
        _say(f"ddp_bench: {entry['summary']}; {source} in {time.monotonic() - began:.1f} s")
    return LoaderArguments(entry["settings"], entry["run"])


def _say(line: str) -> None:
    """Through the job's logging where it has set any up, and otherwise to stderr."""
    record = _log.makeRecord(_log.name, logging.INFO, __file__, 0, line, (), None)
    if _log.level > logging.INFO:
        return
    if _log.hasHandlers():
        _log.handle(record)
    elif logging.lastResort:
        logging.lastResort.handle(record)
