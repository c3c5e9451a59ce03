"""A watched loader's rate and wait over time, with the changes that --tune made."""

import math
from functools import partial
from itertools import pairwise

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ddp_bench.reports.plots import rate_axis
from ddp_bench.reports.svg import BLUE, GREY, INK, ORANGE, Plot
from ddp_bench.reports.watched import LoaderView
from ddp_bench.schema.history import LoaderHistory

_LABEL_ROWS = 3
_LABELS_ACROSS = 12  # that fit side by side
_GAP = 4  # times the usual spacing; the line is broken where the loader was idle for longer


def history_plots(view: LoaderView) -> list[Plot]:
    history = view.history
    if not history.points:
        return []
    return [
        Plot("Samples/s over time", history.loader, False, partial(_rate, history)),
        Plot("Waiting for data over time", history.loader, False, partial(_wait, history)),
    ]


def _rate(history: LoaderHistory, axes: Axes) -> None:
    rates = [point.samples_per_s for point in history.points]
    _over_time(history, rates, BLUE, axes)
    rate_axis(axes, max(rates) * 1.08)


def _wait(history: LoaderHistory, axes: Axes) -> None:
    _over_time(history, [100 * point.data_wait for point in history.points], ORANGE, axes)
    axes.set(ylim=(-3, 112), yticks=range(0, 101, 25), ylabel="% of the time")
    axes.grid(axis="y")


def _over_time(history: LoaderHistory, values: list[float], colour: str, axes: Axes) -> None:
    times_s = [point.at_s for point in history.points]
    end_s = max([times_s[-1], *(change.at_s for change in history.changes)]) * 1.04
    unit_s, unit = (
        (3600, "hours") if end_s > 10800 else (60, "minutes") if end_s > 300 else (1, "seconds")
    )
    spacings_s = [later - earlier for earlier, later in pairwise(times_s)]
    usual_s = sorted(spacings_s)[len(spacings_s) // 2] if spacings_s else 1.0
    line: list[tuple[float, float]] = []
    for at_s, value, spacing_s in zip(times_s, values, [0.0, *spacings_s], strict=True):
        line += [(math.nan, math.nan)] * (spacing_s > _GAP * usual_s) + [(at_s / unit_s, value)]
    axes.plot(*zip(*line, strict=True), "o-", color=colour, linewidth=1.3, markersize=2)

    start_s = max(0.0, min([times_s[0], *(change.at_s for change in history.changes)]) - usual_s)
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
