"""The report's plots. One with nothing to show is left out."""

import math
from collections.abc import Iterable, Sequence
from functools import partial

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import EngFormatter, MaxNLocator

from ddp_bench.base import units
from ddp_bench.base.records.run import Run, Scaling
from ddp_bench.base.records.trial import Trial
from ddp_bench.results.reports.cases import CaseView, dataset_is_emulated, rank_noun
from ddp_bench.results.reports.svg import BLUE, COLOURS, GREY, INK, ORANGE, Plot

MOST_RANKS_SHOWN = 16


def case_plots(case: CaseView) -> dict[str, Plot]:
    """A case's plots by name. For example, `["throughput"].svg()` is a file for a README."""
    trials = case.ranked
    timed = next((t for t in (case.recommended, *trials) if t and _has_timeline(t)), None)
    plots = {}
    for name, title, draw, wanted in (
        ("throughput", "Samples/s against workers", _throughput, trials),
        ("heatmap", "Samples/s by workers and prefetch", _heatmap, len(_cells(trials)) > 1),
        ("utilization", "Utilization and waiting", _utilization, _shares(trials)),
        ("memory", "Memory against speed", _memory, any(t.peak_memory_bytes for t in trials)),
    ):
        if wanted:
            plots[name] = Plot(title, case.title, case.emulated, partial(draw, case))
    if timed:
        title = "An epoch's first batches"
        subject = str(timed.settings)
        plots["timeline"] = Plot(title, subject, case.emulated, partial(_timeline, timed))
    return plots


def scaling_plots(run: Run) -> list[Plot]:
    noun = rank_noun(run)
    return [
        Plot(
            f"Scaling by {noun} count",
            curve.dataset,
            dataset_is_emulated(run, curve.dataset),
            partial(_scaling, curve, noun),
        )
        for curve in run.scaling
        if len(curve.points) > 1
    ]


def _throughput(case: CaseView, axes: Axes) -> None:
    """Draws the best rate at each worker count, with a line for each persistence and pinning."""
    place = _categories(axes.xaxis, (t.settings.num_workers for t in case.ranked), "workers")
    series: dict[tuple[bool, bool], list[Trial]] = {}
    for trial in case.ranked:
        key = trial.settings.persistent_workers, trial.settings.pin_memory
        series.setdefault(key, []).append(trial)
    for (persistent, pinned), trials in sorted(series.items()):
        best = _best_by_workers(trials)
        x = [place[t.settings.num_workers] for t in best]
        colour = COLOURS[persistent + 2 * pinned]
        label = "persistent" if persistent else "not persistent"
        if pinned:
            label += ", pinned"
        axes.plot(x, _rates(best), "o-", color=colour, markersize=4, label=label)
        low, high = zip(*(_error_bar(t) for t in best), strict=True)
        axes.vlines(x, low, high, color=colour, linewidth=4, alpha=0.35)
    top = _rates(case.ranked)[0]
    if ceiling := case.diagnosis and case.diagnosis.ceiling_samples_per_s:
        # A ceiling far above would flatten the curves, so the legend alone gives it.
        is_far_above = ceiling > 4 * top
        label = f"ceiling {units.rate(ceiling)}" + (" (above)" if is_far_above else "")
        axes.axhline(ceiling, color=GREY, linestyle="--", linewidth=1, label=label)
        top = top if is_far_above else max(top, ceiling)
    if pick := case.recommended:
        _ring(axes, place[pick.settings.num_workers], pick)
    axes.set_xlim(-0.4, len(place) - 0.6)
    rate_axis(axes, top)


def _heatmap(case: CaseView, axes: Axes) -> None:
    cells = _cells(case.ranked)
    columns = _categories(axes.xaxis, (workers for workers, _ in cells), "workers")
    rows = _categories(axes.yaxis, (prefetch for _, prefetch in cells), "prefetch factor")
    grid = [[math.nan] * len(columns) for _ in rows]
    top = max(_rates(cells.values()))
    for (workers, prefetch), trial in cells.items():
        value = trial.samples_per_s or 0
        grid[rows[prefetch]][columns[workers]] = value
        if len(columns) <= 8 and len(rows) <= 10:
            text = units.rate(value, trial.interval)
            colour = "#fefefe" if value > 0.6 * top else "#111111"  # as the cells, in any theme
            axes.text(columns[workers], rows[prefetch], text, ha="center", va="center", c=colour)
    edges = ([i - 0.5 for i in range(len(side) + 1)] for side in (columns, rows))
    axes.pcolormesh(*edges, grid, cmap="Blues", vmin=0, vmax=top * 1.1, edgecolors="white", lw=1)
    axes.set_xlabel("workers (darker is faster; blank was not run)")


def _utilization(case: CaseView, axes: Axes) -> None:
    best = _best_by_workers(case.ranked)
    place = _categories(axes.xaxis, (t.settings.num_workers for t in best), "workers")
    for colour, (label, shares) in zip(COLOURS, _shares(best).items(), strict=False):
        axes.plot(list(place.values()), shares, "o-", color=colour, markersize=4, label=label)
    axes.set(xlim=(-0.4, len(place) - 0.6), ylim=(-3, 104), ylabel="%")
    axes.grid(axis="y")


def _memory(case: CaseView, axes: Axes) -> None:
    trials = [trial for trial in case.ranked if trial.peak_memory_bytes]
    gib = [(trial.peak_memory_bytes or 0) / 2**30 for trial in trials]
    axes.plot(gib, _rates(trials), "o", color=BLUE, markersize=5, alpha=0.7, label="a setting")
    if (pick := case.recommended) and pick.peak_memory_bytes:
        _ring(axes, pick.peak_memory_bytes / 2**30, pick)
    axes.set(xlabel="peak memory, GiB", xlim=(0, max(gib) * 1.1))
    axes.xaxis.set_major_locator(MaxNLocator(5))
    rate_axis(axes, max(_rates(trials)))


def _timeline(trial: Trial, axes: Axes) -> None:
    """Draws each rank's first batches as a bar of waiting and stepping."""
    waits = []
    steps = []
    for line in trial.timeline:
        batches = list(zip((0.0, *line.stepped_s), line.arrived_s, line.stepped_s, strict=False))
        waits.append([(asked, arrived - asked) for asked, arrived, _ in batches])
        steps.append([(arrived, stepped - arrived) for _, arrived, stepped in batches])
    longest = sorted(range(len(waits)), key=lambda rank: -sum(wait for _, wait in waits[rank]))
    name = "rank" if len(waits) <= MOST_RANKS_SHOWN else "ranks that waited most"
    for rank, row in _categories(axes.yaxis, longest[:MOST_RANKS_SHOWN], name).items():
        for spans, colour, label in ((waits, ORANGE, "waiting for data"), (steps, BLUE, "step")):
            axes.broken_barh(
                spans[rank], (row - 0.35, 0.7), color=colour, lw=0, label=None if row else label
            )
    last = min(len(waits), MOST_RANKS_SHOWN) - 1
    margin = max(0.6, (4 - last) / 2)  # so that one or two ranks are bars, not walls
    axes.set(xlabel="seconds", xlim=(0, None), ylim=(last + margin, -margin))
    axes.xaxis.set_major_locator(MaxNLocator(5))


def _scaling(curve: Scaling, noun: str, axes: Axes) -> None:
    sizes = [point.world_size for point in curve.points]
    rates = [point.samples_per_s for point in curve.points]
    ideal = [rates[0] * size / sizes[0] for size in sizes]
    axes.plot(sizes, ideal, "--", color=GREY, linewidth=1, label="linear")
    axes.plot(sizes, rates, "o-", color=BLUE, markersize=4, label="recommended setting")
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    axes.set_xlabel(f"{noun}s")
    rate_axis(axes, max(*ideal, *rates))


def _categories(axis: Axis, values: Iterable[int], label: str) -> dict[int, int]:
    """Spaces the values evenly along the axis, and gives each one's place."""
    ordered = sorted(set(values))
    every = math.ceil(len(ordered) / MOST_RANKS_SHOWN)
    axis.set_ticks(range(0, len(ordered), every), [str(value) for value in ordered[::every]])
    axis.set_label_text(label)
    return {value: place for place, value in enumerate(ordered)}


def rate_axis(axes: Axes, top: float) -> None:
    """Sets the y axis up for samples/s, from 0 to a little above `top`."""
    axes.set(ylabel="samples/s", ylim=(0, top * 1.15 or 1))
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    axes.yaxis.set_major_formatter(EngFormatter(sep="") if top >= 5000 else "{x:,g}")
    axes.grid(axis="y")


def _ring(axes: Axes, x: float, pick: Trial) -> None:
    """Marks the recommended setting with a ring."""
    axes.plot([x], _rates([pick]), "o", markersize=11, mfc="none", mec=INK, label="recommended")


def _error_bar(trial: Trial) -> tuple[float, float]:
    informative = units.span(trial.samples_per_s, trial.interval)
    return trial.interval if informative and trial.interval else (math.nan, math.nan)


def _rates(trials: Iterable[Trial]) -> list[float]:
    return [trial.samples_per_s or 0.0 for trial in trials]


def _best_by_workers(ranked: Sequence[Trial]) -> list[Trial]:
    """The fastest trial at each worker count. `ranked` has the fastest first."""
    best = {trial.settings.num_workers: trial for trial in reversed(ranked)}
    return [best[workers] for workers in sorted(best)]


def _cells(ranked: Sequence[Trial]) -> dict[tuple[int, int], Trial]:
    """The fastest trial at each worker count and prefetch factor."""
    return {
        (trial.settings.num_workers, trial.settings.prefetch_factor): trial
        for trial in reversed(ranked)
        if trial.settings.prefetch_factor
    }


def _shares(trials: Sequence[Trial]) -> dict[str, list[float]]:
    """In percent, for each figure that was measured at all."""
    series = {
        "GPU utilization": [trial.gpu_utilization for trial in trials],
        "share of ceiling": [trial.ceiling_share for trial in trials],
        "waiting for data": [trial.data_wait for trial in trials],
        "NVML": [trial.nvml_utilization for trial in trials],
    }
    return {
        label: [math.nan if share is None else 100 * share for share in shares]
        for label, shares in series.items()
        if any(share is not None for share in shares)
    }


def _has_timeline(trial: Trial) -> bool:
    return any(rank.stepped_s for rank in trial.timeline)
