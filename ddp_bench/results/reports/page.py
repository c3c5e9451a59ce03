"""What the HTML page shows of each loader or case, in one form for every kind of run."""

import shlex
from dataclasses import dataclass

from ddp_bench.base.records.options import Options
from ddp_bench.base.records.run import Diagnosis, Recommendation, Run
from ddp_bench.base.records.secrets import masked
from ddp_bench.base.records.trial import Trial
from ddp_bench.results.reports import bars, plots, sentences, tables, watched
from ddp_bench.results.reports.answer import Answer
from ddp_bench.results.reports.cases import CaseView, cases_of
from ddp_bench.results.reports.history_plots import history_plots, memory_plots
from ddp_bench.results.reports.svg import Plot
from ddp_bench.results.reports.tables import Table
from ddp_bench.results.reports.watched import LoaderView


@dataclass(frozen=True)
class Part:
    """One loader of a watched job, or one case of a sweep."""

    title: str
    emulated: bool
    diagnosis: Diagnosis | None
    recommendation: Recommendation | None
    stages: list[bars.Bar]
    plots: list[Plot]  # the most telling first
    ranks: dict[int, list[bars.Cell]]
    table: Table | None
    notes: list[str]  # these go below the table
    failures: tuple[Trial, ...] = ()
    is_subject: bool = False  # the verdict is about this part

    @property
    def why(self) -> str:
        """Which chart best shows the cause: `ranks`, `stages`, `plot`, or an empty string."""
        found = self.diagnosis
        if self.ranks and found and found.bottleneck == "straggler":
            return "ranks"
        in_the_making = found and found.loader and found.bottleneck in ("cpu", "io", "stalls")
        if self.stages and in_the_making and found and found.cause != "hang":
            return "stages"
        return "plot" if self.plots else ""


def parts_of(run: Run, answer: Answer) -> list[Part]:
    """The page's parts, with the one that the verdict is about first."""
    views = [_loader(run, view, view == answer.subject) for view in watched.loaders_of(run)]
    cases = [_case(run, case, case == answer.subject) for case in cases_of(run)]
    return sorted([*views, *cases], key=lambda part: not part.is_subject)


def command_line(run: Run) -> str:
    """The command that made the run, without secrets.

    It is written out from the options, leaving out those that have their default values.
    """
    defaults = {} if run.command == "run" else Options().model_dump(mode="json")
    words = ["ddp-bench", run.command]
    for name, value in run.options.items():
        if name != "command" and value not in (None, False, [], defaults.get(name)):
            words.append(f"--{name.replace('_', '-')}")
            if value is not True:  # a switch takes no value
                values = value if isinstance(value, list) else [value]
                words.append(",".join(map(str, values)))
    if command := run.options.get("command"):
        words += ["--", *map(str, command)]
    return shlex.join(masked(words))


def _loader(run: Run, view: LoaderView, is_subject: bool) -> Part:
    history = view.history
    found = view.diagnosis
    return Part(
        title=view.title,
        emulated=False,
        diagnosis=found,
        recommendation=view.recommendation,
        stages=bars.stage_bars(found.breakdown) if found else [],
        plots=history_plots(view) + (memory_plots(run) if is_subject else []),
        ranks=bars.rank_cells(view.trial.data_wait_by_rank or (), history.ranks, history.nodes),
        table=watched.table(view),
        notes=[f"{watched.LEGEND}.", *watched.facts(view), *watched.changes(view)],
        is_subject=is_subject,
    )


def _case(run: Run, case: CaseView, is_subject: bool) -> Part:
    trial = case.recommended or next(iter(case.ranked), None)
    found = case.diagnosis
    waits = (trial.data_wait_by_rank or ()) if trial else ()
    gpus = len(run.machine.gpus)
    nodes = tuple(rank // gpus for rank in range(len(waits))) if gpus and len(run.nodes) > 1 else ()
    return Part(
        title=case.title,
        emulated=case.emulated,
        diagnosis=found,
        recommendation=case.recommendation,
        stages=bars.stage_bars(found.breakdown) if found else [],
        plots=list(plots.case_plots(case).values()),
        ranks=bars.rank_cells(waits, nodes=nodes),
        table=tables.ranking(case, wide=True) if case.ranked else None,
        notes=[f"{tables.legend([case])}.", sentences.PLOT_LEGEND] if case.ranked else [],
        failures=case.unmeasured,
        is_subject=is_subject,
    )
