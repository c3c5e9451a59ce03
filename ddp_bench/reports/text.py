"""A run as plain text for a terminal, 100 columns wide."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from tabulate import simple_separated_format, tabulate

from ddp_bench.reports import escape, outline
from ddp_bench.reports.outline import Section
from ddp_bench.reports.tables import Table
from ddp_bench.schema.run import Run

WIDTH = 100


def render_run(run: Run) -> str:
    return _render(outline.whole_run(run))


def render_recommendations(run: Run) -> str:
    return _render(outline.recommendations(run))


def _render(sections: Iterable[Section]) -> str:
    parts = ("\n" * (not part.continues) + "\n".join(_lines(part)) for part in sections)
    return "\n".join(parts).removeprefix("\n")


def _lines(section: Section) -> Iterator[str]:
    indent = "  " if section.title or section.continues else ""
    yield from _wrap(section.title, "", "")
    if section.table:
        yield from _table(section.table)
    yield from _wrap(section.arguments, indent, indent + "    ")
    for paragraph in section.paragraphs:
        yield from _wrap(paragraph, indent, indent)
    for bullet in section.bullets:
        yield from _wrap(bullet, indent + "- ", indent + "  ")
    for line in escape.lines(section.code).splitlines():
        yield f"    {line}".rstrip()


def _wrap(text: str, first: str, rest: str) -> list[str]:
    return textwrap.wrap(
        escape.line(text),
        WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_on_hyphens=False,
    )


def _table(table: Table) -> Iterator[str]:
    # Only the labels in a first column can be moved to lines of their own.
    for gap in ("  ",) if table.header[0] else ("  ", " "):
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
