"""`sweep`: measure a grid of settings, and recommend one for each GPU count."""

import time
from pathlib import Path
from typing import Any

from ddp_bench.api.runs import options_to_resume
from ddp_bench.engine import cases
from ddp_bench.engine.grid_search import GridSearch
from ddp_bench.engine.run_writer import RunWriter, recording
from ddp_bench.executors.launcher import open_launcher
from ddp_bench.schema.case import Case
from ddp_bench.schema.options import Options, split_flags
from ddp_bench.schema.progress import Listener
from ddp_bench.schema.run import Notice, Run
from ddp_bench.schema.trial import Trial
from ddp_bench.search.pick import choose
from ddp_bench.telemetry.limits import usable_cores

_CASE_S = 38.0, 68.0  # what a case may take on 2 cores, and on 16 or more
_ALL_S = 540.0
_PAGE_S = 3.0


def sweep(*, resume: str | Path | None = None, **flags: Any) -> Run | None:
    """Measures a grid of settings, stores the run under `out`, and returns it.

    The arguments are the flags of `python -m ddp_bench sweep`, with underscores; an axis takes a
    list or one value. Under `torchrun`, call it on every rank: all but rank 0 get None.
    Raises `ValueError` for bad input.
    """
    options, out = split_flags(flags)
    return run_sweep(options, out=out, resume=resume)


def run_sweep(
    options: Options,
    *,
    out: str | Path = "results",
    resume: str | Path | None = None,
    listener: Listener | None = None,
) -> Run | None:
    with open_launcher() as launcher:
        if launcher is None:
            return None
        if resume is not None:
            options = options_to_resume(resume, options)
        todo = cases.plan(options, launcher)
        with recording("sweep", options, launcher, out, resume, listener) as record:
            if not record.run.complete:
                record.store(complete=_sweep(record, todo))
            launcher.end_job()
            record.write_page()
            return record.run


def _sweep(record: RunWriter, todo: list[Case]) -> bool:
    """Whether all that was planned was run."""
    options, complete = record.options, True
    if True in options.pin_memory and not cases.use_cuda(options):
        message = "pin_memory was not measured: it needs a GPU and a step that is not emulated."
        record.warn([Notice(kind="pin_memory", message=message)])
    case_s = _CASE_S[0] + (_CASE_S[1] - _CASE_S[0]) * min(1.0, max(0.0, usable_cores() - 2) / 14)
    ends = record.began + min(_ALL_S, case_s * len(todo))
    if options.budget:
        ends = record.deadline = record.began + max(options.budget - _PAGE_S, options.budget / 2)
    fatal_error: set[str] = set()
    for place, case in enumerate(todo):
        if case.dataset not in fatal_error:
            left_s = max(0.0, ends - time.monotonic())
            share_s = left_s / (len(todo) - place)
            heat = GridSearch(record, case, _tuned(record, case), share_s, after_s=left_s - share_s)
            complete &= heat.run()
            if heat.fatal_error and not case.variant.asked():
                fatal_error.add(case.dataset)
    return complete


def _tuned(record: RunWriter, case: Case) -> Trial | None:
    """The pick of the first variant that worked, unless that is this one."""
    for trial in record.run.trials:
        if (trial.dataset, trial.world_size, trial.status) == (case.dataset, case.world_size, "ok"):
            first = case.model_copy(update={"variant": trial.variant})
            return None if first == case else choose(record.trials_of(first))
    return None
