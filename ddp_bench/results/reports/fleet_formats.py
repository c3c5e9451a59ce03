"""The ranking of a folder's jobs as a table, Markdown, CSV, JSON or one page."""

import csv
import io
import json
import os
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import quote

from tabulate import tabulate

from ddp_bench.base import units
from ddp_bench.base.records.fleet import Fleet, JobWaste
from ddp_bench.results.reports import escape
from ddp_bench.results.reports.fleet import by_name
from ddp_bench.results.reports.templating import render_page

# Plain words for a cause, where its stored name would not do.
_CAUSES = {
    "step": "keeps up",
    "cpu": "CPU work",
    "io": "storage",
    "gc": "garbage collection",
    "handoff": "passing batches",
    "straggler": "a slow rank",
    "start": "starting workers",
    "stop": "stopping workers",
}
_NAMED_RUNS = 3  # only so many are named of the runs that were left out for one reason
_REMEDY_WIDTH = 72  # in the table for a terminal
_ALIGNS = ("left", "right", "right", "right", "right", "right", "left", "left")
_CSV_COLUMNS = "name", "runs", "ranks", "on_gpus", "rank_hours", "lost_rank_hours", "wait", "cause"


def render_fleet(fleet: Fleet, form: str, page_folder: Path) -> str:
    """Renders the ranking. An HTML page links to each run's own from `page_folder`, where it
    lies."""
    if form == "json":
        return json.dumps(fleet.model_dump(), indent=2)
    jobs = by_name(fleet.jobs)
    if form == "csv":
        return _csv(jobs, fleet)
    if form == "html":
        return _page(jobs, fleet, page_folder)
    if form == "markdown":
        notes = (f"- {escape.markdown(note)}" for note in _left_out(fleet))
        blocks = f"## {_headline(jobs)}", _table(jobs, "pipe", escape.markdown), "\n".join(notes)
    else:
        notes = (escape.line(note) for note in _left_out(fleet))
        blocks = _headline(jobs), _table(jobs, "plain", _shortened), "\n".join(notes)
    return "\n\n".join(filter(None, blocks))


def _unit(jobs: list[JobWaste]) -> str:
    return "GPU-hours" if jobs and all(job.on_gpus for job in jobs) else "rank-hours"


def _hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else units.significant(hours, 3)


def _headline(jobs: list[JobWaste]) -> str:
    if not jobs:
        return "No watched job could be ranked."
    lost = sum(job.lost_rank_hours for job in jobs)
    spent = sum(job.rank_hours for job in jobs)
    return (
        f"{units.count(sum(job.runs for job in jobs), 'watched run')} lost {_hours(lost)} of "
        f"{_hours(spent)} {_unit(jobs)} ({units.share(lost / spent)}) waiting for data."
    )


def _name(job: JobWaste) -> str:
    return f"{job.name} ({', '.join(job.remarks)})" if job.remarks else job.name


def _cause(job: JobWaste) -> str:
    return _CAUSES.get(job.cause or "", (job.cause or "no diagnosis").replace("_", " "))


def _shortened(text: str) -> str:
    """Escapes a cell for the terminal, and cuts a long one short."""
    line = escape.line(text)
    return (
        textwrap.shorten(line, _REMEDY_WIDTH) if len(line) > _REMEDY_WIDTH and " " in line else line
    )


def _table(jobs: list[JobWaste], form: str, as_text: Callable[[str], str]) -> str:
    """The table in one of tabulate's forms. `as_text` escapes the cells that hold users' text."""
    if not jobs:
        return ""
    header = "job", "runs", "ranks", _unit(jobs), "lost", "wait", "cause", "first remedy"
    rows = [
        (
            *(as_text(_name(job)), str(job.runs), str(job.ranks)),
            *(_hours(job.rank_hours), _hours(job.lost_rank_hours), units.share(job.wait)),
            *(_cause(job), as_text(job.remedy or "")),
        )
        for job in jobs
    ]
    lost = sum(job.lost_rank_hours for job in jobs)
    spent = sum(job.rank_hours for job in jobs)
    runs = str(sum(job.runs for job in jobs))
    rows.append(("total", runs, "", _hours(spent), _hours(lost), units.share(lost / spent), "", ""))
    return tabulate(rows, header, form, colalign=_ALIGNS, disable_numparse=True)


def _left_out(fleet: Fleet) -> Iterator[str]:
    """A sentence for each reason, which names the first few runs."""
    by_reason = defaultdict[str, list[str]](list)
    for run in fleet.left_out:
        by_reason[run.reason].append(os.path.relpath(run.run_dir, fleet.folder))
    for reason, runs in by_reason.items():
        more = f" and {len(runs) - _NAMED_RUNS:,} more" if len(runs) > _NAMED_RUNS else ""
        yield f"Left out: {', '.join(runs[:_NAMED_RUNS])}{more}. {reason}"


def _csv(jobs: list[JobWaste], fleet: Fleet) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*_CSV_COLUMNS, "remedy", "run_dir", "remarks"])
    rows = [
        [
            *(getattr(job, name) for name in _CSV_COLUMNS),
            job.remedy,
            job.run_dir,
            "; ".join(job.remarks),
        ]
        for job in jobs
    ]
    no_figures = [None] * (len(_CSV_COLUMNS) + 1)
    rows += [[*no_figures, run.run_dir, run.reason] for run in fleet.left_out]
    for row in rows:
        writer.writerow(escape.csv_cell(cell) if isinstance(cell, str) else cell for cell in row)
    return text.getvalue().removesuffix("\n")


def _page(jobs: list[JobWaste], fleet: Fleet, page_folder: Path) -> str:
    def link(job: JobWaste) -> str | None:
        """The link to a run's own page, or None if it has none, as when it was killed."""
        page = Path(job.run_dir, "report.html")
        return (
            "./" + quote(os.fsencode(os.path.relpath(page, page_folder))) if page.exists() else None
        )

    runs_of = defaultdict[str, list[JobWaste]](list)
    for job in fleet.jobs:
        runs_of[job.name].append(job)
    return render_page(
        "fleet.html",
        headline=_headline(jobs),
        jobs=jobs,
        runs_of=runs_of,
        most_hours=max((job.lost_rank_hours for job in jobs), default=0.0) or 1.0,
        unit=_unit(jobs),
        left_out=list(_left_out(fleet)),
        folder_name=os.path.basename,
        hours=_hours,
        cause=_cause,
        link=link,
        units=units,
    )
