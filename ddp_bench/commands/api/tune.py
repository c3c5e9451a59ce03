"""`tune`: the best setting for each case, without running the grid."""

from pathlib import Path

from ddp_bench.base import units
from ddp_bench.base.errors import UserError
from ddp_bench.base.records.case import Case, Variant
from ddp_bench.base.records.options import Options
from ddp_bench.base.records.parsing import flag_name
from ddp_bench.base.records.progress import Listener
from ddp_bench.base.records.run import Notice, Run
from ddp_bench.base.records.settings import TUNABLE
from ddp_bench.base.telemetry.limits import memory_available
from ddp_bench.loader.safety.memory_budget import DEFAULT_SHARE
from ddp_bench.trials.engine import cases
from ddp_bench.trials.engine.run_writer import RunWriter, recording
from ddp_bench.trials.engine.tuning import UNPINNED, Tuner, TuningOptions, assuming_host_work
from ddp_bench.trials.ranks.failures import OutOfTime
from ddp_bench.trials.ranks.launcher import open_launcher


def run_tune(
    options: Options, *, out: str | Path = "results", listener: Listener | None = None
) -> Run | None:
    """Tunes each case and stores the run. Returns None on all ranks but 0 of torchrun."""
    with open_launcher() as launcher:
        if launcher is None:
            return None
        for name in (*TUNABLE, *Variant.model_fields):
            if len(getattr(options, name)) > 1:
                raise UserError(
                    f"tune holds {flag_name(name)} fixed: give one value, or use sweep."
                )
        todo = cases.plan(options, launcher)
        with recording("tune", options, launcher, out, None, listener) as writer:
            for case in todo:
                key = case.dataset, case.world_size
                if not any((r.dataset, r.world_size) == key for r in writer.run.recommendations):
                    _tune(writer, case)
            writer.store(complete=True)
            return writer.run


def _tune(writer: RunWriter, case: Case) -> None:
    """Tunes one case, and stores its trials and its recommendation."""
    options = writer.options
    name = f"{case.dataset}, {units.count(case.world_size, 'GPU')}"
    step = assuming_host_work(case.step, bool(writer.run.machine.gpus))
    fixed = {key: values[0] for key in TUNABLE if (values := getattr(options, key))}
    writer.tell(f"{name}: starting")
    try:
        trials = writer.trial_set(case.model_copy(update={"step": step}))
        evaluator = writer.open_case(trials, max_memory=int(DEFAULT_SHARE * memory_available()))
    except OutOfTime:
        writer.warn([Notice(kind="budget", message=f"The budget ran out before {name}: raise it.")])
        return
    if evaluator:
        how = TuningOptions(fixed, pin=bool(writer.run.machine.gpus))
        tuned = Tuner(evaluator, how, lambda doing: writer.tell(f"{name}: {doing}")).run()
        if tuned.recommendation:
            writer.change(recommendations=(*writer.run.recommendations, tuned.recommendation))
        writer.warn(tuned.notices)
        if how.pin and not cases.use_cuda(options):
            writer.warn([UNPINNED])
        writer.close_case(evaluator, tuned.pick)
    writer.store()
