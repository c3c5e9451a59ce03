"""A run as plain text for a terminal, 100 columns wide."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tabulate import simple_separated_format, tabulate

from ddp_bench.base import units
from ddp_bench.base.records.run import Run
from ddp_bench.results.reports import escape, outline, watched
from ddp_bench.results.reports.outline import Section
from ddp_bench.results.reports.tables import Table

WIDTH = 100
_WATCHED_LINES = 13  # the most that `run` prints at the end of a job
_LOADERS_LISTED = 3  # the most loaders in its table
# The warnings that come first, where not all of them fit in the brief report.
_URGENT = (
    "min_workers_unused",
    "uneven_steps",
    "other_load",
    "saved_state",
    "stream",
    "random_state",
    "memory_growth",
    "some_ranks",
    "lost_ranks",
)


def render_run(run: Run) -> str:
    return _render(outline.whole_run(run))


def render_brief(run: Run) -> str:
    """What a command ends with. `report` has the rest."""
    return _watched(run) if run.loaders else _render(outline.measured(run))


def render_recommendations(run: Run) -> str:
    return _render(outline.recommendations(run))


def _watched(run: Run) -> str:
    """The few lines that `run` ends with: the answer, the loaders, and the warnings that fit."""
    lead = outline.lead(run)
    lines = [*_lines(replace(lead, closing="")), *_table(watched.overview(run, _LOADERS_LISTED))]
    cache = [str(run.decoded_cache)] if run.decoded_cache else []
    urgent = sum(notice.kind in _URGENT for notice in run.warnings)
    ranked = sorted(run.warnings, key=lambda notice: notice.kind not in _URGENT)
    warnings = list(dict.fromkeys(f"Warning: {notice.message}" for notice in ranked))
    left_out = 0
    for text in filter(None, [*warnings[:urgent], *cache, lead.closing, *warnings[urgent:]]):
        more = _wrap(text, "", "  ")
        if len(lines) + len(more) < _WATCHED_LINES:
            lines += more
        elif text in warnings:
            left_out += 1
    if left_out:
        lines.append(f"The report has {units.count(left_out, 'more warning')}.")
    return "\n".join(lines)


def _render(sections: Iterable[Section]) -> str:
    lines: list[str] = []
    for section in sections:
        if lines and not section.continues:
            lines.append("")
        lines += _lines(section)
    return "\n".join(lines)


def _lines(section: Section) -> Iterator[str]:
    indent = "  " if section.title or section.continues else ""
    yield from _wrap(section.title, "", "")
    if section.table:
        yield from _table(section.table)
    yield from _wrap(section.arguments, indent, indent + "    ")
    for paragraph in section.paragraphs:
        yield from _wrap(paragraph, indent, indent)
    for number, step in enumerate(section.steps, 1):
        yield from _wrap(step, f"  {number}. ", "     ")
    for bullet in section.bullets:
        yield from _wrap(bullet, indent + "- ", indent + "  ")
    yield from _wrap(section.closing, indent, indent + "  ")
    for line in escape.lines(section.code).splitlines():
        yield f"    {line}".rstrip()


def _wrap(text: str, first: str, rest: str) -> list[str]:
    """Wraps text to the width, with one indent for the first line and another for the rest."""
    return textwrap.wrap(
        escape.line(text),
        WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_on_hyphens=False,
    )


def _table(table: Table) -> Iterator[str]:
    """A table's lines, made to fit the width.

    One whose first column has a heading holds labels there, which can move to lines of their own.
    Any other is narrowed by closing the gaps.
    """
    gaps = ["  "] if table.header[0] else ["  ", " "]
    for gap in gaps:
        lines = _aligned([table.header, *table.rows], table.aligns, gap)
        if max(map(len, lines)) <= WIDTH:
            yield from lines
            return
    # The first column's long labels get lines of their own, above their figures.
    header, *rest = _aligned([row[1:] for row in (table.header, *table.rows)], table.aligns[1:])
    yield header
    figures: dict[str, list[str]] = {}
    for row, line in zip(table.rows, rest, strict=True):
        figures.setdefault(row[0], []).append(line)
    for label, lines in figures.items():
        yield from _wrap(label, "", "")
        yield from lines


def _aligned(rows: Sequence[Sequence[str]], aligns: Sequence[str], gap: str = "  ") -> list[str]:
    # The header goes in as a row, since tabulate would pad a real one by two more columns.
    cells = [[escape.line(cell) for cell in row] for row in rows]
    form = simple_separated_format(gap)
    return tabulate(cells, tablefmt=form, colalign=aligns, disable_numparse=True).split("\n")
