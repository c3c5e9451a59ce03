"""A run as GitHub-flavoured Markdown."""

import re
from collections.abc import Iterator

from tabulate import tabulate

from ddp_bench.base.records.run import Run
from ddp_bench.results.reports import escape, outline
from ddp_bench.results.reports.outline import Section


def render_markdown(run: Run) -> str:
    blocks = [block for section in outline.whole_run(run) for block in _blocks(section) if block]
    return "\n\n".join([f"# DataLoader {run.command}, {escape.markdown(run.created)}", *blocks])


def _blocks(section: Section) -> Iterator[str]:
    if section.title:
        yield f"## {escape.markdown(section.title)}"
    if table := section.table:
        rows = [[escape.markdown(cell) for cell in row] for row in table.rows]
        yield tabulate(rows, table.header, "pipe", colalign=table.aligns, disable_numparse=True)
    if section.arguments:
        yield _fenced(section.arguments)
    yield from map(escape.markdown, section.paragraphs)
    yield "\n".join(f"1. {escape.markdown(step)}" for step in section.steps)
    yield "\n".join(f"- {escape.markdown(bullet)}" for bullet in section.bullets)
    yield escape.markdown(section.closing)
    if section.code:
        yield _fenced(section.code)


def _fenced(code: str) -> str:
    """A code block, whose fence is longer than any run of backticks in the code."""
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", code))])
    return f"{fence}python\n{escape.lines(code).rstrip()}\n{fence}"
