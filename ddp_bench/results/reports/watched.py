"""The words and tables for a job that `run` watched. Nothing here is escaped."""

from collections.abc import Iterator
from dataclasses import dataclass

from ddp_bench.base import units
from ddp_bench.base.records.history import LoaderHistory
from ddp_bench.base.records.run import Diagnosis, Recommendation, Run
from ddp_bench.base.records.trial import Trial
from ddp_bench.results.reports.cases import rank_noun
from ddp_bench.results.reports.tables import Table, bottleneck_cell, settings_columns, token_columns

LEGEND = (
    "wait: share of the time spent waiting for data, the mean of the ranks; step: the time between "
    "two batches, without the wait for other ranks; start: the wait for an epoch's first batch"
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

    @property
    def label(self) -> str:
        return self.history.label or self.history.loader

    @property
    def trial(self) -> Trial:
        """The trial that stands for the loader: the diagnosed one, or else its last setting's."""
        changes = self.history.changes
        diagnosed = [t for t in self.trials if t.bottleneck]
        latest = [t for t in self.trials if changes and t.settings == changes[-1].settings]
        return (diagnosed or latest or self.trials)[-1]

    @property
    def seconds(self) -> float:
        """The time that the job spent on this loader, in steps and in waits."""
        return sum(seen.seconds for trial in self.trials for seen in trial.observations)

    @property
    def lost(self) -> float:
        return lost_share(self.trial)

    @property
    def keeps_up(self) -> bool:
        return bool(self.diagnosis and self.diagnosis.bottleneck == "step")


def lost_share(trial: Trial) -> float:
    """The share of the time in which the job waits for data, on one rank or another."""
    seen = trial.observations
    if trial.step_s is None or trial.world_size == 1 or not seen:
        return trial.data_wait or 0.0
    in_step = sum(each.step_s for each in seen) / sum(each.epoch_s for each in seen)
    return max(1 - in_step, *(trial.data_wait_by_rank or (0.0,)))


def loaders_of(run: Run) -> list[LoaderView]:
    """Gathers what the run holds about each watched loader."""
    picks = {pick.loader: pick for pick in run.recommendations}
    diagnoses = {diagnosis.loader: diagnosis for diagnosis in run.diagnoses}
    views = []
    for history in run.loaders:
        name = history.loader
        trials = tuple(trial for trial in run.trials if trial.loader == name)
        first = trials[0]
        batch = f", batch {first.batch_size}" if first.batch_size else ""
        ranks = units.count(first.world_size, rank_noun(run))
        what = f"{history.purpose.capitalize()} loader at {history.label or name}"
        title = f"{what} ({first.dataset}, {ranks}{batch})"
        views.append(LoaderView(title, history, trials, picks.get(name), diagnoses.get(name)))
    return views


def overview(run: Run, most: int) -> Table:
    """A row for each of the loaders that took most time."""
    views = sorted(loaders_of(run), key=lambda view: -view.seconds)[:most]
    views.sort(key=lambda view: view.history.purpose)
    total_s = max(run.seconds or 0.0, sum(view.seconds for view in views))
    columns: dict[str, list[str]] = {
        "loader": [view.label for view in views],
        "for": [view.history.purpose for view in views],
        "of the job": [units.share(view.seconds / total_s) for view in views],
        "workers": [str(view.trial.settings.num_workers) for view in views],
        "samples/s": [units.rate(view.trial.samples_per_s) for view in views],
        "wait": [units.share(view.lost) for view in views],
        "limit": [bottleneck_cell(view.trial) for view in views],
    }
    return Table.of(columns, ["loader", "for", "limit"])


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
        **token_columns(trials),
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
    """Sentences on a loader's batches, its pauses, and each rank's wait."""
    history = view.history
    epochs = units.count(len(history.epoch_starts_s), "epoch")
    text = f"{history.batches:,} batches on each rank, in {epochs}."
    if history.paused_s > 0.1:
        paused = units.duration(history.paused_s)
        text += f" Checkpoints, validation and compiling took another {paused} within epochs."
    yield text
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
    ranks = view.history.ranks
    trial = view.trials[-1]
    who = f"Rank {ranks[0]}" if len(ranks) == 1 else f"Ranks {ranks[0]} to {ranks[-1]}"
    return f"{who} waited for {view.label} {units.share(trial.data_wait)} of the time."


def changes(view: LoaderView) -> list[str]:
    """What --tune did: the latest changes, if there were many."""
    made = view.history.changes
    listed = [
        f"At {units.duration(change.at_s)}: {change.settings} ({change.reason})"
        for change in made[-_CHANGES_LISTED:]
    ]
    if earlier := len(made) - len(listed):
        listed.insert(0, f"{units.count(earlier, 'earlier change')}: see run.json.")
    return listed
