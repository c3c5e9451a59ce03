"""Reads the figures of a stored run, or of a pytest-benchmark JSON file."""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from ddp_bench.base.errors import UserError
from ddp_bench.base.records.comparison import METRICS, Metric, Reading
from ddp_bench.base.records.figures import Figure, LoaderInfo, StoredCase, StoredResults
from ddp_bench.base.records.machine import Machine
from ddp_bench.base.records.run import Run
from ddp_bench.base.records.trial import Trial
from ddp_bench.checks.compare.one_setting import case_name, reading_of
from ddp_bench.results.store.runs import load_run

# Consecutive rounds are correlated, so thousands count as only this many independent ones.
_MOST_ROUNDS = 30


def read_results(name: str) -> StoredResults:
    """Reads a stored run, or a pytest-benchmark file, into the one form that is compared."""
    try:
        document = json.loads(Path(name).read_bytes())
    except (OSError, ValueError):
        document = None  # a run's folder, or something that load_run will explain
    if not (isinstance(document, dict) and "benchmarks" in document):
        return _of_run(load_run(name))
    try:
        return _of_pytest(document)
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{name} is not as pytest-benchmark writes it: save it again with --benchmark-json."
        ) from error


def workload_of(trial: Trial) -> dict[str, str]:
    """What a trial measured. Two cases can be compared only if all of this is equal."""
    return {
        "dataset": trial.dataset,
        "ranks": str(trial.world_size),
        "batch size": str(trial.batch_size),
        "step": trial.step,
        "variant": str(trial.variant) or "none",
        "page cache": trial.page_cache,
    }


def _of_run(run: Run) -> StoredResults:
    hardware = _hardware(run.machine) | {"nodes": str(len(run.nodes) or 1)}
    if len({node.id for node in run.nodes}) > 1:
        hardware["kinds of node"] = ", ".join(sorted(node.id for node in run.nodes))
    cases = tuple(_of_trial(trial, run.command == "tune") for trial in run.trials)
    return StoredResults(
        kind="a stored run", hardware=hardware, software=run.software.versions, cases=cases
    )


def _of_trial(trial: Trial, tuned: bool) -> StoredCase:
    """One trial as a case. `tuned` says that a search chose its settings.

    Another search may try others, and the baselines depend on the machine's cores. So such cases
    are optional: it is no error if the other run lacks them.
    """
    return StoredCase(
        name=case_name(trial.dataset, trial.world_size, trial.step, trial.settings, trial.variant),
        workload=workload_of(trial),
        figures=_figures_of_trial(trial),
        failure=None if trial.status == "ok" else trial.reason or trial.status,
        skipped=trial.status in ("skipped", "unsafe"),
        optional=tuned or trial.role == "baseline",
        seconds=sum(observation.seconds for observation in trial.observations) or None,
    )


def _figures_of_trial(trial: Trial) -> dict[Metric, Figure]:
    """A trial's figures, with their scatter. One that did not work has none."""
    if trial.status != "ok" or not trial.samples_per_s:
        return {}
    if not trial.observations:
        return {"samples_per_s": Figure(value=trial.samples_per_s, spread=None, count=1)}
    figures = _figures([reading_of(observation) for observation in trial.observations])
    # The trial's own rate is its samples over its time, which is truer than a mean of rates.
    rate = figures["samples_per_s"].model_copy(update={"value": trial.samples_per_s})
    return figures | {"samples_per_s": rate}


def _of_pytest(document: dict[str, Any]) -> StoredResults:
    """Reads pytest-benchmark's JSON. A test that used our fixture has more figures than others."""
    machine = document["machine_info"]
    cpu = machine.get("cpu") or {}
    hardware = {
        "CPU": str(cpu.get("brand_raw") or machine.get("processor")),
        "cores": str(cpu.get("count")),
        "architecture": str(machine.get("machine")),
        "system": str(machine.get("system")),
    }
    cases = []
    for benchmark in document["benchmarks"]:
        stats = benchmark["stats"]
        name = benchmark["fullname"]
        # The mean is the time for one call. Our fixture's timer makes that the time for one sample.
        rate = Figure(
            value=1 / stats["mean"],
            spread=stats["stddev"] / stats["mean"] if stats["rounds"] > 1 else None,
            count=min(stats["rounds"], _MOST_ROUNDS),
        )
        if not rate.value > 0:
            raise ValueError("a time must be above 0")
        if ours := (benchmark.get("extra_info") or {}).get("ddp_bench"):
            info = LoaderInfo.model_validate(ours)
            hardware |= {f"usable {key}": value for key, value in _hardware(info.machine).items()}
            figures = _figures(info.readings) | {"samples_per_s": rate}
            case = StoredCase(
                name=name, workload=info.workload, figures=figures, seconds=info.seconds
            )
        else:
            case = StoredCase(
                name=name, workload={}, figures={"calls_per_s": rate}, seconds=stats.get("total")
            )
        cases.append(case)
    return StoredResults(
        kind="pytest-benchmark JSON",
        hardware=hardware,
        software={"python": str(machine.get("python_version"))},
        cases=tuple(cases),
    )


def _hardware(machine: Machine) -> dict[str, str]:
    """What must be equal for two machines' figures to be comparable."""
    return {
        "CPU": machine.cpu,
        "cores": f"{machine.cores:g}",
        "memory": f"{machine.memory_bytes / 2**30:.0f} GiB",
        "GPUs": ", ".join(gpu.name for gpu in machine.gpus) or "none",
    }


def _figures(readings: Sequence[Reading]) -> dict[Metric, Figure]:
    """The mean of each metric over the readings, with its scatter as a share of that mean."""
    figures = {}
    for metric in METRICS:
        if values := [value for reading in readings if (value := getattr(reading, metric))]:
            spread = stdev(values) / fmean(values) if len(values) > 1 else None
            figures[metric] = Figure(value=fmean(values), spread=spread, count=len(values))
    return figures
