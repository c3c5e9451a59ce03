"""`autotune`: the best loader arguments, from inside a running job.

This module also loads on macOS and Windows, so what needs Linux is imported late.
"""

from __future__ import annotations

import logging
import os
import sys
import time
import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, SupportsIndex

from ddp_bench.base.records.run import Notice
from ddp_bench.base.records.settings import Settings, with_fixed
from ddp_bench.trials.engine.answers import Report, as_given, with_notices
from ddp_bench.trials.engine.request import TuningRequest

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from ddp_bench.base.records.run import Run

_log = logging.getLogger("ddp_bench")
_NEEDS_LINUX = "autotune measures only on Linux, so these settings are as given and not tuned."


class LoaderArguments(dict[str, Any]):
    """The four tunable arguments, with the evidence for them as `report`."""

    def __init__(self, settings: dict[str, Any], run: str) -> None:
        super().__init__(settings)
        self._run = run

    @cached_property
    def report(self) -> Run:
        """The record that `tune --json` prints. `print` shows it as `tune` does."""
        return Report.from_text(self._run)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # It is pickled as a plain mapping, so that a checkpoint loads without ddp_bench.
        # `torch.save` writes protocol 2, and `torch.load` then accepts an OrderedDict but no dict.
        plain = OrderedDict if int(protocol) <= 2 else dict
        return plain, (), None, None, iter(self.items())


def autotune(
    data: Any,
    *,
    step: Callable[[Any], Any] | None = None,
    step_time: float | str | None = None,
    step_cpu: float | str | None = None,
    restore: Any = (),
    budget: float | str = 60.0,
    max_memory: int | str | None = None,
    group: ProcessGroup | None = None,
    cache: bool = True,
    **loader_kwargs: Any,
) -> LoaderArguments:
    """Finds the best `num_workers`, `prefetch_factor`, `persistent_workers` and `pin_memory`.

    Call it on every rank, before training. The ranks measure at once and get the same answer. It
    reads the data only in child processes, and leaves this one as it was. On macOS and Windows it
    measures nothing, and returns the settings as given with a warning.

    Args:
        data: A Dataset, or a DataLoader. A DataLoader's present settings are kept if they reach
            98% of the best rate. A wrapper around a DataLoader stands for that loader.
        step: Your training step, `step(batch)`. It is really run, so list what it changes in
            `restore`.
        step_time: In place of `step`: how long a step takes, in seconds or as text such as "26ms".
            With neither, it tunes for the most samples/s.
        step_cpu: With `step_time`: the part of a step in which the CPU works. The default is all
            of it on a machine with a GPU, and none of it elsewhere.
        restore: The objects that `step` changes, such as the model, the optimizer and the scaler.
            They are put back exactly.
        budget: The most seconds that it may take. It returns as soon as it knows.
        max_memory: The memory that this node's loaders may use, in bytes or as text such as "4GB".
            The default is half of what is free.
        group: The process group of the ranks that load data together. The default is all ranks.
        cache: Whether to use and keep this machine's earlier answer for the same data and step.
        **loader_kwargs: Your other DataLoader arguments, such as `batch_size` and `sampler`. If you
            give one of the four tuned arguments, it is held fixed.

    Returns:
        A dict of the four arguments, for `DataLoader(..., **kwargs)`. Its attribute `report` is the
        evidence, as a run like the one that `sweep` returns. Print it to see each trial.

    Raises:
        ValueError: An argument is wrong. The message names the remedy.
        RuntimeError: The data cannot be read, or another rank has failed.
    """
    step_arguments: Any = {"step": step, "step_time": step_time, "step_cpu": step_cpu}
    return tune_request(
        lambda: TuningRequest.of(
            data, restore=restore, max_memory=max_memory, **step_arguments, **loader_kwargs
        ),
        budget=budget,
        group=group,
        cache=cache,
    )


def tune_request(
    make_request: Callable[[], TuningRequest],
    notices: Sequence[Notice] = (),
    *,
    budget: float | str = 60.0,
    group: ProcessGroup | None = None,
    cache: bool = True,
) -> LoaderArguments:
    """The body of `autotune`, which the integrations share.

    `make_request` is called only once the ranks have met, so that bad input on one of them is
    raised on all.
    """
    began = time.monotonic()
    budget_s = TuningRequest.seconds(budget, "budget")
    if not can_measure():
        answer = as_given(make_request(), 1, Notice(kind="platform", message=_NEEDS_LINUX))
        warnings.warn(f"ddp_bench: {answer['summary']}.", RuntimeWarning, stacklevel=3)
        return LoaderArguments(answer["settings"], answer["run"])
    from ddp_bench.trials.engine.tune_in_job import tune_in_job

    request, answer, source = tune_in_job(make_request, budget_s, group, cache)
    answer = with_notices(answer, notices)
    if source:
        _say(f"ddp_bench: {answer['summary']}; {source} in {time.monotonic() - began:.1f} s")
    settings = with_fixed(Settings(**answer["settings"]), request.fixed)
    return LoaderArguments(settings.model_dump(), answer["run"])


def can_measure() -> bool:
    """Whether this system has what the trials need."""
    return sys.platform == "linux" and hasattr(os, "fork") and hasattr(os, "sched_getaffinity")


def _say(line: str) -> None:
    """Prints a line through the job's logging if it has set any up, and otherwise to stderr."""
    record = _log.makeRecord(_log.name, logging.INFO, __file__, 0, line, (), None)
    if _log.level > logging.INFO:
        return
    if _log.hasHandlers():
        _log.handle(record)
    elif logging.lastResort:
        logging.lastResort.handle(record)
