"""A run's trials, grouped as every format shows them."""

from dataclasses import dataclass

from ddp_bench.base import units
from ddp_bench.base.records.case import Variant
from ddp_bench.base.records.run import Diagnosis, Recommendation, Run
from ddp_bench.base.records.trial import Trial


@dataclass(frozen=True)
class CaseView:
    """The trials that differ only in their loader settings."""

    name: str  # the dataset and the GPU count
    conditions: str  # the batch size, the step, the page cache and the variant
    emulated: bool
    pinning_measured: bool
    ranked: tuple[Trial, ...]  # those with a rate, the fastest first
    unmeasured: tuple[Trial, ...]
    recommendation: Recommendation | None
    diagnosis: Diagnosis | None

    @property
    def title(self) -> str:
        return f"{self.name} ({self.conditions})"

    @property
    def recommended(self) -> Trial | None:
        wanted = self.recommendation and self.recommendation.settings
        return next((trial for trial in self.ranked if trial.settings == wanted), None)


def cases_of(run: Run) -> list[CaseView]:
    """Groups the trials that we ran ourselves. A watched job's are in `watched.loaders_of`."""
    groups: dict[tuple[str, int, Variant], list[Trial]] = {}
    for trial in (trial for trial in run.trials if trial.loader is None):
        groups.setdefault((trial.dataset, trial.world_size, trial.variant), []).append(trial)
    picks = {(p.dataset, p.world_size): p for p in run.recommendations if p.loader is None}
    diagnoses = {(found.dataset, found.world_size): found for found in run.diagnoses}
    compared = {(row.dataset, row.world_size, row.variant) for row in run.strategies}
    views = []
    for key, trials in groups.items():
        ranked = sorted(filter(_measured, trials), key=lambda trial: -(trial.samples_per_s or 0))
        # The recommendation is for the first variant that worked.
        pick = picks.pop(key[:2], None) if ranked else None
        if pick is None and key in compared and len(trials) == 1:
            continue  # its one figure is a row of the strategies' table
        # With autotune(step=), only the trial with no workers has an emulated step.
        typical = min(ranked or trials, key=lambda trial: is_emulated(trial.step))
        emulated = is_emulated(typical.step)
        views.append(
            CaseView(
                name=case_name(run, *key[:2]),
                conditions=_conditions(typical),
                emulated=emulated,
                pinning_measured=bool(run.machine.gpus) and not emulated,
                ranked=tuple(ranked),
                unmeasured=tuple(trial for trial in trials if not _measured(trial)),
                recommendation=pick,
                diagnosis=diagnoses.pop(key[:2], None) if ranked else None,
            )
        )
    return views


def is_emulated(step: str) -> bool:
    return step.startswith("emulated ")


def dataset_is_emulated(run: Run, dataset: str) -> bool:
    steps = [trial.step for trial in run.trials if trial.dataset == dataset]
    return bool(steps) and all(map(is_emulated, steps))


def rank_noun(run: Run) -> str:
    return "GPU" if run.machine.gpus else "rank"


def case_name(run: Run, dataset: str, world_size: int) -> str:
    return f"{dataset}, {units.count(world_size, rank_noun(run))}"


def _measured(trial: Trial) -> bool:
    return trial.status == "ok" and trial.samples_per_s is not None


def _conditions(trial: Trial) -> str:
    parts = [
        f"batch {trial.batch_size}" if trial.batch_size else "",
        "no step" if trial.step == "none" else trial.step,
        f"{trial.page_cache} cache",
        str(trial.variant),
    ]
    return ", ".join(filter(None, parts))
