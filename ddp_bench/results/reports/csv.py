"""One row for each trial, unrounded. What was not measured is an empty cell."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from ddp_bench.base.records.case import Variant
from ddp_bench.base.records.run import Run
from ddp_bench.base.records.settings import TUNABLE
from ddp_bench.base.records.trial import Percentiles, Trial
from ddp_bench.results.reports import escape

_CASE = ("dataset", "world_size", "batch_size", "step", "page_cache", "role")
_FIGURES = (
    "data_wait",
    "gpu_utilization",
    "utilization_source",
    "nvml_utilization",
    "epoch_start_s",
    "cpu_cores",
    "peak_memory_bytes",
    "peak_shm_bytes",
    "gpu_memory_bytes",
    "all_reduce_s",
    "bottleneck",
    "straggler_rank",
)
_COLUMNS = (
    *("machine", "created", *_CASE, *TUNABLE),
    *("status", "reason", "samples_per_s", "interval_low", "interval_high", *_FIGURES),
    *(f"batch_wait_{name}_s" for name in Percentiles.model_fields),
    *(f"variant_{name}" for name in Variant.model_fields),
    *("loader", "step_s", "ceiling_share", "tokens_per_s", "padding"),
)


def render_csv(runs: Sequence[Run]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_COLUMNS)
    for run in runs:
        for trial in run.trials:
            cells = map(_values(run, trial).get, _COLUMNS)
            writer.writerow(escape.csv_cell(c) if isinstance(c, str) else c for c in cells)
    return text.getvalue().removesuffix("\n")


def _values(run: Run, trial: Trial) -> dict[str, Any]:
    low, high = trial.interval or (None, None)
    return {
        **dict(trial),
        **trial.settings.model_dump(),
        **{f"batch_wait_{name}_s": value for name, value in trial.batch_wait_s or ()},
        **{f"variant_{name}": value for name, value in trial.variant},
        "machine": run.machine.id,
        "created": run.created,
        "interval_low": low,
        "interval_high": high,
    }
