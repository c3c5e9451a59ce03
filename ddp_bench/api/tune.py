"""`tune`: the best setting for each case, without running the grid."""

from pathlib import Path

from ddp_bench import units
from ddp_bench.engine import cases, tasks
from ddp_bench.engine.run_writer import RunWriter, recording
from ddp_bench.engine.tuning import MEMORY_SHARE, tune_case
from ddp_bench.errors import UserError
from ddp_bench.executors.launcher import open_launcher
from ddp_bench.schema.case import Case, Variant
from ddp_bench.schema.options import Options
from ddp_bench.schema.progress import Listener
from ddp_bench.schema.run import Run
from ddp_bench.schema.settings import TUNABLE
from ddp_bench.telemetry.limits import memory_available


def run_tune(
    options: Options, *, out: str | Path = "results", listener: Listener | None = None
) -> Run | None:
    with open_launcher() as launcher:
        if launcher is None:
            return None
        for name in (*TUNABLE, *Variant.model_fields):
            if len(getattr(options, name)) > 1:
                flag = "--" + name.replace("_", "-")
                raise UserError(f"tune holds {flag} fixed: give one value, or use sweep.")
        todo = cases.plan(options, launcher)
        with recording("tune", options, launcher, out, None, listener) as record:
            for case in todo:
                key = case.dataset, case.world_size
                if not any((r.dataset, r.world_size) == key for r in record.run.recommendations):
                    _tune(record, case)
            record.store(complete=True)
            return record.run


def _tune(record: RunWriter, case: Case) -> None:
    options, name = record.options, f"{case.dataset}, {units.count(case.world_size, 'GPU')}"
    held = {key: values[0] for key in TUNABLE if (values := getattr(options, key))}
    record.tell(f"{name}: starting")
    study = record.study(case, max_memory=int(MEMORY_SHARE * memory_available()))
    tuned = tune_case(
        study,
        held,
        pin=lambda: (
            cases.use_cuda(options) and all(study.runner.call(tasks.pinning_pays, reads=True))
        ),
        tell=lambda doing: record.tell(f"{name}: {doing}"),
    )
    if tuned.recommendation:
        record.change(recommendations=(*record.run.recommendations, tuned.recommendation))
    record.warn(tuned.notices)
    record.close_case(study, tuned.pick)
