"""The words and tables for a job that `run` watched. Nothing here is escaped."""

from collections.abc import Iterator
from dataclasses import dataclass

from ddp_bench import units
from ddp_bench.reports.cases import rank_noun
from ddp_bench.reports.tables import Table, bottleneck_cell, settings_columns
from ddp_bench.schema.history import LoaderHistory
from ddp_bench.schema.run import Diagnosis, Recommendation, Run
from ddp_bench.schema.trial import Trial

LEGEND = (
    "wait: share of the time spent waiting for data; step: the time between two batches, without "
    "the wait for other ranks; start: the wait for an epoch's first batch"
)
_CHANGES_LISTED = 12
_RANKS_LISTED = 16


@dataclass(frozen=True)
class LoaderView:
    """All that a run holds about one loader."""

    title: str
    history: LoaderHistory
    trials: tuple[Trial, ...]  # in the order used
    recommendation: Recommendation | None
    diagnosis: Diagnosis | None


def loaders_of(run: Run) -> list[LoaderView]:
    picks = {pick.loader: pick for pick in run.recommendations}
    diagnoses = {diagnosis.loader: diagnosis for diagnosis in run.diagnoses}
    views = []
    for history in run.loaders:
        name = history.loader
        trials = tuple(trial for trial in run.trials if trial.loader == name)
        first = trials[0]
        batch = f", batch {first.batch_size}" if first.batch_size else ""
        ranks = units.count(first.world_size, rank_noun(run))
        title = f"{history.purpose.capitalize()} loader at {name} ({first.dataset}, {ranks}{batch})"
        views.append(LoaderView(title, history, trials, picks.get(name), diagnoses.get(name)))
    return views


def table(view: LoaderView) -> Table:
    """A row for each setting that the loader had. Where there were several, some were only tried,
    so each row says on how many batches it rests."""
    trials = view.trials
    pinned = any(trial.settings.pin_memory for trial in trials)
    columns = settings_columns([trial.settings for trial in trials], pinned)
    if len(trials) > 1:
        counts = (sum(seen.batches for seen in trial.observations) for trial in trials)
        columns["batches"] = [f"{count:,}" for count in counts]
    columns |= {
        "samples/s": [units.rate(trial.samples_per_s) for trial in trials],
        "wait": [units.share(trial.data_wait) for trial in trials],
        "step": [units.duration(trial.step_s) for trial in trials],
        "start": [units.duration(trial.epoch_start_s) for trial in trials],
        "NVML": [units.share(trial.nvml_utilization) for trial in trials],
        "memory": [units.size(trial.peak_memory_bytes) for trial in trials],
        "shm": [units.size(trial.peak_shm_bytes) for trial in trials],
        "bottleneck": [bottleneck_cell(trial) for trial in trials],
    }
    return Table.of(columns, ["bottleneck"])


def facts(view: LoaderView) -> Iterator[str]:
    history = view.history
    epochs = units.count(len(history.epoch_starts_s), "epoch")
    paused = (
        f" Checkpoints, validation and compiling took another {units.duration(history.paused_s)} "
        "within epochs."
    )
    yield f"{history.batches:,} batches on each rank, in {epochs}." + paused * (
        history.paused_s > 0.1
    )
    waits = next((t.data_wait_by_rank for t in reversed(view.trials) if t.data_wait_by_rank), ())
    if len(waits) > _RANKS_LISTED:
        yield f"Wait by rank: from {units.share(min(waits))} to {units.share(max(waits))}."
    elif len(waits) > 1:
        yield f"Wait by rank: {', '.join(map(units.share, waits))}."


def part_of_job(run: Run) -> str:
    """One sentence about a node whose figures are gathered on another."""
    if not run.loaders:
        return "No loader was seen here."
    view = loaders_of(run)[0]
    ranks, trial = view.history.ranks, view.trials[-1]
    who = f"Rank {ranks[0]}" if len(ranks) == 1 else f"Ranks {ranks[0]} to {ranks[-1]}"
    return f"{who} waited for {trial.loader} {units.share(trial.data_wait)} of the time."


def changes(view: LoaderView) -> list[str]:
    """What --tune did: the latest changes, if there were many."""
    made = view.history.changes
    listed = [
        f"At {units.duration(change.at_s)}: {change.settings} ({change.reason})"
        for change in made[-_CHANGES_LISTED:]
    ]
    earlier = len(made) - len(listed)
    return [f"{units.count(earlier, 'earlier change')}: see run.json."] * bool(earlier) + listed
