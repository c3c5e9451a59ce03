"""The image pipelines of `sweep --pipeline` side by side. Nothing here is escaped."""

import difflib

from ddp_bench.base import units
from ddp_bench.base.records.case import PipelineName
from ddp_bench.base.records.pipelines import PipelineResult, source_code
from ddp_bench.base.records.run import Run
from ddp_bench.results.reports.cases import case_name, is_emulated, rank_noun
from ddp_bench.results.reports.tables import Table


def ranking(run: Run) -> dict[str, Table]:
    """A table for each dataset and GPU count, by its title. The fastest pipeline comes first."""
    groups: dict[str, list[PipelineResult]] = {}
    for result in run.pipelines:
        step = "no step" if result.step == "none" else result.step
        title = f"Pipelines for {case_name(run, result.dataset, result.world_size)} ({step})"
        groups.setdefault(title, []).append(result)
    return {title: _table(results) for title, results in groups.items()}


def notes(run: Run) -> list[str]:
    """What to know when reading those tables."""
    said = []
    if any(result.predicted_cores_per_gpu for result in run.pipelines):
        said.append(f"cores: the predicted number that would keep each {rank_noun(run)} fed.")
    for result in run.pipelines:
        if result.pipeline != "pillow" and is_emulated(result.step):
            said.append(
                "The emulated step does not convert uint8 batches, as a GPU would in well under a "
                "millisecond."
            )
        elif result.pipeline != "pillow" and result.step == "none":
            said.append("With no step, uint8 batches are not converted.")
        if result.pipeline == "resized":
            said.append(
                "resized changes the pixels, so check your accuracy with it. It was measured on "
                f"copies of a sample: copies of all of {result.dataset} would take about "
                f"{units.size(result.predicted_disk_bytes)}."
            )
        if result.pipeline == "spdl":
            said.append("The workers of spdl are threads.")
    return list(dict.fromkeys(said))


def code(run: Run) -> dict[str, str]:
    """The lines in which each pipeline differs from the one that it builds on, by title."""
    shown = {}
    for name in dict.fromkeys(result.pipeline for result in run.pipelines):
        if name in ("uint8", "tensor"):
            shown[f"{name}: the lines that differ from pillow"] = _difference("pillow", name)
        elif name != "pillow":
            shown[f"{name}: what it adds to tensor"] = source_code(name)
    return shown


def _difference(old: PipelineName, new: PipelineName) -> str:
    lines = difflib.ndiff(source_code(old).splitlines(), source_code(new).splitlines())
    return "\n".join(line for line in lines if line[0] in "+-" and line[1:].strip())


def _table(results: list[PipelineResult]) -> Table:
    base = next((result for result in results if result.pipeline == "pillow"), results[0])
    rows = sorted(results, key=lambda result: -result.samples_per_s)
    cores = [row.predicted_cores_per_gpu for row in rows]
    columns = {
        "pipeline": [str(row.pipeline) for row in rows],
        "workers": [str(row.settings.num_workers) for row in rows],
        "prefetch": [str(row.settings.prefetch_factor or "") for row in rows],
        "samples/s": [units.rate(row.samples_per_s, row.interval) for row in rows],
        "95% CI": [units.margin(row.samples_per_s, row.interval) for row in rows],
        f"vs {base.pipeline}": [units.ratio(r.samples_per_s / base.samples_per_s) for r in rows],
        "CPU/image": [units.duration(row.cpu_seconds_per_image) for row in rows],
        "memory": [units.size(row.peak_memory_bytes) for row in rows],
        "cores": [f"{n:.1f}" if n else units.NOT_MEASURED for n in cores],
    }
    return Table.of(columns, ["pipeline"])
