"""`sweep`: measure a grid of settings, and recommend one for each GPU count."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from ddp_bench.analysis.search.grid import is_default
from ddp_bench.base.records.case import Case
from ddp_bench.base.records.options import Options, split_flags
from ddp_bench.base.records.progress import Listener
from ddp_bench.base.records.run import Notice, Run
from ddp_bench.base.records.trial import Trial
from ddp_bench.base.telemetry.limits import usable_cores
from ddp_bench.commands.api.runs import options_to_resume
from ddp_bench.trials.engine import cases, what_ifs
from ddp_bench.trials.engine.grid_search import GridSearch
from ddp_bench.trials.engine.run_writer import RunWriter, recording
from ddp_bench.trials.ranks.launcher import open_launcher

# Without `--budget`, a case may take longer on a machine with more cores, since its grid is larger.
_CORES_RANGE = 2, 16
_CASE_S_RANGE = 38.0, 68.0
_ALL_S = 540.0  # the most time for all cases together
_PAGE_S = 3.0  # kept back from a budget, for writing the report's page
_LATE_S = 12.0  # this long after its planned end, a default sweep tries no more what-ifs


def sweep(*, resume: str | Path | None = None, **flags: Any) -> Run | None:
    """Measures a grid of settings, stores the run, and returns it.

    Under `torchrun`, call it on every rank.

    Args:
        resume: The folder of an interrupted run, which is then finished.
        **flags: The flags of `ddp-bench sweep`, with underscores, such as `dataset`, `gpus`,
            `num_workers` and `out`. An axis takes a list or one value.

    Returns:
        The run, with the fields that `--json` prints: `recommendations` (each with `settings` and
        `samples_per_s`), `trials`, `diagnoses`, `warnings`, `machine` and `run_dir`. Under
        `torchrun`, all ranks but 0 get None.

    Raises:
        ValueError: A flag is wrong. A trial that fails is no error: it has a `status` and `reason`.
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
    """The body of `sweep`, which the command line shares. None on all ranks but 0 of torchrun."""
    with open_launcher() as launcher:
        if launcher is None:
            return None
        if resume is not None:
            options = options_to_resume(resume, options)
        todo = cases.plan(options, launcher)
        with recording("sweep", options, launcher, out, resume, listener) as writer:
            if not writer.run.complete:
                writer.store(complete=_sweep(writer, todo))
            launcher.end_job()
            writer.write_page()
            return writer.run


def _sweep(writer: RunWriter, todo: list[Case]) -> bool:
    """Measures each case in its share of the time. Returns whether all of them were finished."""
    options = writer.options
    complete = True
    if True in options.pin_memory and not cases.use_cuda(options):
        message = "pin_memory was not measured: it needs a GPU and a step that is not emulated."
        writer.warn([Notice(kind="pin_memory", message=message)])
    case_s = float(np.interp(usable_cores(), _CORES_RANGE, _CASE_S_RANGE))
    ends = writer.began + min(_ALL_S, case_s * len(todo))
    if options.budget:
        ends = writer.deadline = writer.began + max(options.budget - _PAGE_S, options.budget / 2)
    elif is_default(options):
        writer.case_deadline = ends + _LATE_S
    broken_datasets: set[str] = set()
    for place, case in enumerate(todo):
        if case.dataset not in broken_datasets:
            left_s = max(0.0, ends - time.monotonic())
            share_s = left_s / (len(todo) - place)
            if options.budget:
                writer.case_deadline = time.monotonic() + share_s
            tuned = _tuned(writer, case)
            if not (tuned or len(options.pipeline) > 1):
                # The case will try what-ifs after its grid, so time is kept back for those.
                share_s -= min(what_ifs.TRY_S, share_s / 3)
            search = GridSearch(writer, case, tuned, share_s, after_s=left_s - share_s)
            complete &= search.run()
            if search.fatal_error and not case.variant.asked():
                broken_datasets.add(case.dataset)
    return complete


def _tuned(writer: RunWriter, case: Case) -> Trial | None:
    """The settings that an earlier variant with the same pipeline chose, which this case then uses.

    If there are none, the case runs a grid of its own.
    """
    pick = writer.first_pick(case, same_pipeline=True)
    return pick if pick and pick.variant != case.variant else None
