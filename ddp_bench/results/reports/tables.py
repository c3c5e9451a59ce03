"""The tables that every format shares. Cells are formatted, but not escaped."""

from collections.abc import Sequence
from dataclasses import dataclass

from ddp_bench.base import units
from ddp_bench.base.records.machine import Machine
from ddp_bench.base.records.run import Breakdown, Recommendation, Run, Strategy
from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trial import Trial
from ddp_bench.results.reports import sentences
from ddp_bench.results.reports.cases import CaseView, is_emulated, rank_noun

# What the columns with these headings mean.
_LEGEND = {
    "wait": "share of the time spent waiting for data",
    "ceiling": "the rate, as a share of the step's rate with no loader running",
    "util": "share of the time in which the device runs the step's own work",
    "emulated util": "share of the time in which the emulated device runs the step",
    "NVML": "what nvidia-smi shows, which counts waiting for another rank as busy",
}


@dataclass(frozen=True)
class Table:
    """Cells of text in columns, for any format."""

    header: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]
    aligns: tuple[str, ...]  # left or right

    @classmethod
    def of(cls, columns: dict[str, list[str]], words: Sequence[str] = ()) -> "Table":
        """Makes a table from its columns, by heading, and leaves out any with nothing measured.

        The columns named in `words` are aligned left, and the others right.
        """
        kept = {name: cells for name, cells in columns.items() if set(cells) - {units.NOT_MEASURED}}
        aligns = tuple("left" if name in words else "right" for name in kept)
        return cls(tuple(kept), tuple(zip(*kept.values(), strict=True)), aligns)


def token_columns(trials: Sequence[Trial]) -> dict[str, list[str]]:
    """The columns for token sequences. For other data they are empty, and so are left out."""
    return {
        "tokens/s": [units.rate(trial.tokens_per_s) for trial in trials],
        "padding": [units.share(trial.padding) for trial in trials],
    }


def ranking(case: CaseView, *, wide: bool = False) -> Table:
    """A case's trials, the fastest first. It fits 100 columns, unless `wide` adds three more."""
    trials = case.ranked
    columns = {
        "": [_marks(case, trial) for trial in trials],
        **settings_columns([trial.settings for trial in trials], case.pinning_measured),
        "samples/s": [units.rate(t.samples_per_s, t.interval) for t in trials],
        "95% CI": [units.margin(t.samples_per_s, t.interval) for t in trials],
        **token_columns(trials),
        "wait": [units.share(t.data_wait) for t in trials],
        "ceiling": [units.share(t.ceiling_share) for t in trials],
        "emulated util" if case.emulated else "util": [
            units.share(t.gpu_utilization) for t in trials
        ],
        "NVML": [units.share(t.nvml_utilization) for t in trials],
        "memory": [units.size(t.peak_memory_bytes) for t in trials],
    }
    if wide:
        columns |= {
            "epoch start": [units.duration(t.epoch_start_s) for t in trials],
            "p99 wait": [
                units.duration(t.batch_wait_s.p99 if t.batch_wait_s else None) for t in trials
            ],
            "cores": [
                units.NOT_MEASURED if t.cpu_cores is None else f"{t.cpu_cores:.1f}" for t in trials
            ],
        }
    return Table.of(columns | {"bottleneck": [bottleneck_cell(t) for t in trials]}, ["bottleneck"])


def legend(cases: Sequence[CaseView]) -> str:
    """Explains those columns of the cases' tables that need it."""
    shown = {name for case in cases for name in ranking(case).header}
    parts = [f"{name}: {meaning}" for name, meaning in _LEGEND.items() if name in shown]
    marks = ["* recommended", "b added as a baseline"]
    if any(_is_stand_in(case, trial) for case in cases for trial in case.ranked):
        marks.append("e with an emulated step")
    return "; ".join([*marks, *parts])


def settings_columns(settings: Sequence[Settings], pinning: bool) -> dict[str, list[str]]:
    """The columns for the four settings. Pinning is shown if it was measured, or differs."""
    columns = {
        "workers": [str(s.num_workers) for s in settings],
        "prefetch": [str(s.prefetch_factor or "") for s in settings],
        "persist": [_yes(s.persistent_workers) if s.num_workers else "" for s in settings],
    }
    if pinning or len({s.pin_memory for s in settings}) > 1:
        columns["pin"] = [_yes(s.pin_memory) for s in settings]
    return columns


def strategies(run: Run) -> dict[str, Table]:
    """A table for each dataset, by its title."""
    groups: dict[str, list[Strategy]] = {}
    for row in run.strategies:
        groups.setdefault(f"Strategies for {row.dataset} ({row.step})", []).append(row)
    return {title: _strategies(rows, rank_noun(run)) for title, rows in groups.items()}


def stages(breakdown: Breakdown) -> Table:
    """The table of where a sample's time goes."""
    columns = {
        "stage": [stage.label for stage in breakdown.stages],
        "per sample": [units.duration(stage.seconds_per_sample) for stage in breakdown.stages],
        "of it CPU": [units.duration(stage.cpu_seconds_per_sample) for stage in breakdown.stages],
        "share": [units.share(stage.share) for stage in breakdown.stages],
    }
    return Table.of(columns, ["stage"])


def machines(named: dict[str, tuple[Machine, dict[str, str]]]) -> Table:
    """A column for each machine: its hardware, and then the further facts given with it."""
    facts = {
        name: {
            "CPU": machine.cpu,
            "usable cores": f"{machine.cores:g}",
            "memory": units.size(machine.memory_bytes),
            "shared memory": units.size(machine.shm_bytes),
            "GPUs": sentences.gpus(machine),
        }
        | more
        for name, (machine, more) in named.items()
    }
    keys = list(dict.fromkeys(key for column in facts.values() for key in column))
    columns = {name: [column.get(key, "") for key in keys] for name, column in facts.items()}
    return Table.of({"": keys} | columns, ["", *columns])


def side_by_side(runs: dict[str, Run]) -> Table:
    """Each run's recommendation for each dataset and GPU count."""
    cells = {name: dict(map(_pick_cell, run.recommendations)) for name, run in runs.items()}
    keys = list(dict.fromkeys(key for column in cells.values() for key in column))
    columns = {name: [got.get(key, "not measured") for key in keys] for name, got in cells.items()}
    return Table.of({"": keys} | columns, ["", *columns])


def _pick_cell(pick: Recommendation) -> tuple[str, str]:
    """A recommendation's row label, and its text."""
    label = f"{pick.loader or pick.dataset}, {units.count(pick.world_size, 'rank')}"
    rate = f"{units.rate(pick.samples_per_s)} samples/s"
    if pick.predicted:
        rate += " predicted"
    step = pick.step if is_emulated(pick.step) else f"step: {pick.step}"
    return label, f"{rate} ({step}, batch {pick.batch_size or 'not fixed'}) with {pick.settings}"


def _strategies(rows: list[Strategy], noun: str) -> Table:
    missing = units.NOT_MEASURED
    columns = {
        "variant": [str(row.variant) or "as it is" for row in rows],
        f"{noun}s": [str(row.world_size) for row in rows],
        "samples/s": [units.rate(row.samples_per_s, row.interval) for row in rows],
        "95% CI": [units.margin(row.samples_per_s, row.interval) for row in rows],
        "vs first": [units.ratio(row.relative) for row in rows],
        f"vs 1 {noun}": [
            f"{units.ratio(row.speedup)} ({units.share(row.efficiency)})"
            if row.speedup
            else missing
            for row in rows
        ],
        "all-reduce": [units.duration(row.all_reduce_s) for row in rows],
        "memory": [units.size(row.peak_memory_bytes) for row in rows],
        "GPU mem": [units.size(row.gpu_memory_bytes) for row in rows],
        "batch": [str(row.global_batch_size or missing) for row in rows],
        "lr": [f"{row.learning_rate:.3g}" if row.learning_rate else missing for row in rows],
    }
    return Table.of(columns, ["variant"])


def _marks(case: CaseView, trial: Trial) -> str:
    """The letters before a trial's row, which `legend` explains."""
    marks = ""
    if trial is case.recommended:
        marks = "*"
    elif trial.role == "baseline":
        marks = "b"
    return f"{marks}e" if _is_stand_in(case, trial) else marks


def _is_stand_in(case: CaseView, trial: Trial) -> bool:
    """Whether this trial's step was emulated, although the case's is real."""
    return is_emulated(trial.step) and not case.emulated


def bottleneck_cell(trial: Trial) -> str:
    if trial.bottleneck == "straggler" and trial.straggler_rank is not None:
        return f"straggler {trial.straggler_rank}"
    return trial.bottleneck or units.NOT_MEASURED


def _yes(value: bool) -> str:
    return "yes" if value else "no"
