"""The page's two charts that are plain HTML, so that their labels wrap and stay text."""

from itertools import groupby
from typing import NamedTuple

from ddp_bench.base import units
from ddp_bench.base.records.run import Breakdown

_MOST_BARS = 7


class Bar(NamedTuple):
    """One row of the chart of where a batch's time goes."""

    label: str
    figures: str
    cpu_percent: float
    wait_percent: float


class Cell(NamedTuple):
    """One rank's square in the chart of how long each rank waits."""

    rank: int
    wait_percent: int


def stage_bars(breakdown: Breakdown) -> list[Bar]:
    """A bar for each of the costliest stages, split into CPU time and waiting."""
    bars = []
    for stage in breakdown.stages[:_MOST_BARS]:
        if stage.share >= 0.01:
            cpu = 100 * stage.share * stage.cpu_s / stage.seconds_per_sample
            figures = f"{units.share(stage.share)}, {units.duration(stage.seconds_per_sample)}"
            bars.append(Bar(stage.label, figures, round(cpu, 1), round(100 * stage.share - cpu, 1)))
    return bars


def rank_cells(
    waits: tuple[float, ...], ranks: tuple[int, ...] = (), nodes: tuple[int, ...] = ()
) -> dict[int, list[Cell]]:
    """Each rank's square, by node. A single rank gets no chart."""
    if len(waits) < 2:
        return {}
    ranks = ranks if len(ranks) == len(waits) else tuple(range(len(waits)))
    nodes = nodes if len(nodes) == len(waits) else (0,) * len(waits)
    rows = sorted(zip(nodes, ranks, waits, strict=True))
    return {
        node: [Cell(rank, round(100 * wait)) for _, rank, wait in own]
        for node, own in groupby(rows, key=lambda row: row[0])
    }
