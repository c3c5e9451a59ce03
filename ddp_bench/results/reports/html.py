"""One self-contained page for one run, or for several side by side."""

import re
from collections.abc import Sequence

from markupsafe import Markup

from ddp_bench.base import units
from ddp_bench.base.records.machine import Machine
from ddp_bench.base.records.run import Run
from ddp_bench.results.reports import (
    page,
    pipelines,
    plots,
    recommendations,
    sentences,
    tables,
)
from ddp_bench.results.reports.answer import answer_of
from ddp_bench.results.reports.svg import THEMED, Plot
from ddp_bench.results.reports.templating import render_page


def render_html(runs: Sequence[Run]) -> str:
    named = {
        f"Run {number}: {run.machine.id}" if len(runs) > 1 else run.machine.id: run
        for number, run in enumerate(runs, 1)
    }
    return render_page(
        "report.html",
        runs=named,
        machines=tables.machines(_machines(named)),
        inline=_inline,
        answer_of=answer_of,
        page=page,
        pipelines=pipelines,
        plots=plots,
        recommendations=recommendations,
        sentences=sentences,
        tables=tables,
        units=units,
    )


def _inline(plot: Plot) -> Markup:
    """A plot as SVG for the inside of the page, from which it takes its size and colours.

    matplotlib has already escaped its text.
    """
    tag, _, rest = plot.svg().partition(">")
    rest = re.sub(r"(?<=fill: )#\w{6}|(?<=stroke: )#\w{6}", lambda m: THEMED.get(m[0], m[0]), rest)
    tag = re.sub(r' (xmlns(:\w+)?|width|height)="[^"]*"', "", tag)
    return Markup(tag) + Markup(' role="img" aria-label="{}">').format(plot.title) + Markup(rest)


def _machines(runs: dict[str, Run]) -> dict[str, tuple[Machine, dict[str, str]]]:
    """The columns of the table of machines: each node's hardware, and the first one's software."""
    columns = {}
    for name, run in runs.items():
        software = run.software.versions | run.software.environment
        for number, node in enumerate(run.nodes or (run.machine,)):
            slowest = ", the slowest" if number == run.slowest_node else ""
            label = f"{name}, node {number}{slowest}" if run.nodes else name
            columns[label] = node, {} if number else software
    return columns
