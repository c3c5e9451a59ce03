"""What a run's figures mean, in words that every format shares. Nothing here is escaped."""

from collections import Counter

from ddp_bench.base import units
from ddp_bench.base.records.machine import Machine
from ddp_bench.base.records.run import Diagnosis, Run, Scaling
from ddp_bench.base.records.settings import Settings
from ddp_bench.results.reports.cases import CaseView, dataset_is_emulated, is_emulated, rank_noun

PLOT_LEGEND = "Lines show the fastest setting at each worker count; bars are 95% intervals."


def gpus(machine: Machine) -> str:
    cards = Counter(f"{gpu.name} ({units.size(gpu.memory_bytes)})" for gpu in machine.gpus)
    return ", ".join(f"{number} × {card}" for card, number in cards.items()) or "no GPU"


def hardware(machine: Machine) -> str:
    cores = units.count(machine.cores, "core")
    return f"{machine.cpu}, {cores}, {units.size(machine.memory_bytes)}, {gpus(machine)}"


def caveats(run: Run) -> list[str]:
    """What to know before reading any figure."""
    said = []
    emulated = any(dataset_is_emulated(run, trial.dataset) for trial in run.trials)
    if emulated or any(is_emulated(pick.step) for pick in run.recommendations):
        said.append(
            "The step is emulated, so pin_memory is not measured and a gain over zero workers is "
            "an upper bound."
        )
    elif not run.machine.gpus and run.command != "run":
        said.append("With no GPU, pin_memory is not measured.")
    if not run.complete and run.command == "run":
        said.append("These are the figures so far: the job is still running, or was killed.")
    elif not run.complete:
        remedy = "sweep --resume finishes it" if run.command == "sweep" else "run tune again"
        said.append(f"This run is incomplete: {remedy}.")
    has_a_figure = any(trial.status == "ok" and trial.samples_per_s for trial in run.trials)
    all_failed = run.trials and run.complete  # which the answer says
    if not (has_a_figure or all_failed):
        said.append("No trial has finished.")
    return said


def failures(case: CaseView) -> list[str]:
    """A line for each reason that trials have no figures. Dozens may have the same one."""
    by_reason: dict[tuple[str, str], list[Settings]] = {}
    for trial in case.unmeasured:
        status: str = "unfinished" if trial.status == "ok" else trial.status
        by_reason.setdefault((status, trial.reason or "not measured"), []).append(trial.settings)
    said = []
    for (status, reason), (first, *others) in by_reason.items():
        more = f" and {units.count(len(others), 'other setting')}" if others else ""
        said.append(f"{status} at {first}{more}: {reason}")
    return said


def scaling(run: Run, curve: Scaling) -> str:
    """Says how one dataset's rate grows with the GPUs, and where that stops."""
    noun = rank_noun(run)
    steps = ", ".join(
        f"{units.ratio(point.speedup)} on {units.count(point.world_size, noun)} "
        f"({units.share(point.efficiency)} efficient)"
        for point in curve.points[1:]
    )
    if curve.stops_after is None:
        verdict = "It scales as far as was measured."
    elif curve.loader_bound:
        verdict = f"Loading stops scaling past {units.count(curve.stops_after, noun)}."
    else:
        verdict = f"It stops scaling past {units.count(curve.stops_after, noun)}, but not "
        verdict += "because of loading."
    mark = " (emulated)" if dataset_is_emulated(run, curve.dataset) else ""
    base = units.count(curve.points[0].world_size, noun)
    return f"{curve.dataset}{mark}, against {base}: {steps}. {verdict}"


def scalings(run: Run) -> list[str]:
    return [scaling(run, curve) for curve in run.scaling if len(curve.points) > 1]


def slowest_node(run: Run) -> str | None:
    if run.slowest_node is None or not 0 <= run.slowest_node < len(run.nodes):
        return None
    node = hardware(run.nodes[run.slowest_node])
    return f"The slowest of the {len(run.nodes)} nodes is node {run.slowest_node}: {node}."


def diagnosed(diagnosis: Diagnosis) -> tuple[str, ...]:
    """A diagnosis's findings, and any remedies that an earlier release stored without a what-if."""
    changes = {what_if.change for what_if in diagnosis.what_ifs}
    return (*diagnosis.findings, *(text for text in diagnosis.remedies if text not in changes))


def warnings(run: Run) -> list[str]:
    said = [notice.message for notice in run.warnings]
    if run.replicas_agree is False:
        said.append("The replicas' parameters differ: check that the step wraps its model in DDP.")
    return list(dict.fromkeys(said))
