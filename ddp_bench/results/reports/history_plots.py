"""A watched loader's rate and wait over time, with its pauses and the changes that --tune made."""

import math
from functools import partial
from itertools import pairwise

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ddp_bench.base.records.history import LoaderHistory
from ddp_bench.base.records.run import Run
from ddp_bench.results.reports.plots import rate_axis
from ddp_bench.results.reports.svg import BLUE, GREY, INK, ORANGE, Plot
from ddp_bench.results.reports.watched import LoaderView

_LABEL_ROWS = 3  # the rows in which the labels of the changes are stacked
_LABELS_ACROSS = 12  # the labels that fit side by side
_GAP = 4  # the line is broken where the loader was idle for so many times the usual spacing


def history_plots(view: LoaderView) -> list[Plot]:
    history = view.history
    if not history.points:
        return []
    return [
        Plot("Waiting for data over time", view.label, False, partial(_wait, history)),
        Plot("Samples/s over time", view.label, False, partial(_rate, history)),
    ]


def memory_plots(run: Run) -> list[Plot]:
    if len(run.memory) < 2:
        return []
    subject = "PSS of the ranks and workers on rank 0's node"
    return [Plot("Memory over time", subject, False, partial(_memory, run))]


def _memory(run: Run, axes: Axes) -> None:
    unit_s, unit = _time_unit(run.memory[-1].at_s)
    gib = [point.pss_bytes / 2**30 for point in run.memory]
    axes.plot([point.at_s / unit_s for point in run.memory], gib, "o-", color=BLUE, markersize=2)
    axes.set(ylim=(0, max(gib) * 1.15), ylabel="GiB", xlabel=f"{unit} since the command started")
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.grid(axis="y")


def _time_unit(end_s: float) -> tuple[int, str]:
    """The seconds in the unit that suits an axis of this length, and that unit's name."""
    if end_s > 3 * 3600:
        return 3600, "hours"
    if end_s > 5 * 60:
        return 60, "minutes"
    return 1, "seconds"


def _rate(history: LoaderHistory, axes: Axes) -> None:
    rates = [point.samples_per_s for point in history.points]
    _over_time(history, rates, BLUE, axes)
    rate_axis(axes, max(rates) * 1.08)


def _wait(history: LoaderHistory, axes: Axes) -> None:
    _over_time(history, [100 * point.data_wait for point in history.points], ORANGE, axes)
    axes.set(ylim=(-3, 112), yticks=range(0, 101, 25), ylabel="% of the time")
    axes.grid(axis="y")


def _over_time(history: LoaderHistory, values: list[float], colour: str, axes: Axes) -> None:
    """Draws one value for each point of the history, with marks for pauses and changes."""
    times_s = [point.at_s for point in history.points]
    end_s = max([times_s[-1], *(change.at_s for change in history.changes)]) * 1.04
    unit_s, unit = _time_unit(end_s)
    spacings_s = [later - earlier for earlier, later in pairwise(times_s)]
    usual_s = sorted(spacings_s)[len(spacings_s) // 2] if spacings_s else 1.0
    line: list[tuple[float, float]] = []
    for at_s, value, spacing_s in zip(times_s, values, [0.0, *spacings_s], strict=True):
        if spacing_s > _GAP * usual_s:
            line.append((math.nan, math.nan))  # which breaks the line
        line.append((at_s / unit_s, value))
    axes.plot(*zip(*line, strict=True), "o-", color=colour, linewidth=1.3, markersize=2)
    if paused := [point.at_s / unit_s for point in history.points if point.paused_s]:
        marks = {"transform": axes.get_xaxis_transform(), "color": GREY, "label": "pause"}
        axes.plot(paused, [0.03] * len(paused), "^", markersize=4, **marks)  # type: ignore[arg-type]

    start_s = max(0.0, min([times_s[0], *(change.at_s for change in history.changes)]) - usual_s)
    # Label each change in the first row that has room, or not at all.
    row_free_at_s = [0.0] * _LABEL_ROWS
    for number, change in enumerate(history.changes):
        label = None if number else "settings changed (workers × prefetch)"
        axes.axvline(change.at_s / unit_s, color=GREY, linestyle=":", linewidth=1, label=label)
        if free_rows := [row for row, at_s in enumerate(row_free_at_s) if at_s <= change.at_s]:
            row_free_at_s[free_rows[0]] = change.at_s + (end_s - start_s) / _LABELS_ACROSS
            text = f" {change.settings.num_workers}×{change.settings.prefetch_factor or 0}"
            position = change.at_s / unit_s, 0.99 - 0.06 * free_rows[0]
            axes.text(
                *position, text, transform=axes.get_xaxis_transform(), va="top", size=7, c=INK
            )
    axes.set(xlim=(start_s / unit_s, end_s / unit_s), xlabel=f"{unit} since the command started")
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
