"""`recommend` and `report`, which answer from stored runs and measure nothing."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ddp_bench.base.errors import UserError
from ddp_bench.base.records.parsing import parse_choice, parse_path
from ddp_bench.commands.cli import flags
from ddp_bench.commands.cli.streams import show
from ddp_bench.results.reports import escape

if TYPE_CHECKING:
    from ddp_bench.base.records.run import Run

_FORMATS = {".txt": "table", ".md": "markdown", ".csv": "csv", ".json": "json", ".html": "html"}


def recommend_command(
    dataset: Annotated[
        flags.Many, typer.Option(metavar="X", help="Only this dataset. Repeatable.")
    ] = None,
    gpus: flags.Gpus = None,
    out: flags.Out = None,
    as_json: flags.Json = False,
) -> None:
    """Print what stored runs say is best for this machine."""
    from ddp_bench.base.records.options import parse_options
    from ddp_bench.commands.api.runs import recommend
    from ddp_bench.results.reports.json import render_json
    from ddp_bench.results.reports.text import render_recommendations

    wanted = parse_options({"dataset": dataset, "gpus": gpus})
    folder = parse_path(out or "results", "--out")
    run = recommend(folder, dataset=wanted.dataset if dataset else (), gpus=wanted.gpus)
    show(render_json(run) if as_json else render_recommendations(run))


def report_command(
    runs: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN...",
            help="A run's folder, its run.json or a --json document; or a folder with many runs.",
        ),
    ],
    form: Annotated[
        flags.One,
        typer.Option(
            "--format",
            metavar="NAME",
            help="table, markdown, csv, json or html. Default: by --output's ending, or table.",
        ),
    ] = None,
    output: Annotated[
        flags.One,
        typer.Option(
            metavar="FILE",
            help="Write here; - is stdout. Default: stdout, or for html RUN/report.html.",
        ),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Show a stored run as a table, Markdown, CSV, JSON or HTML.

    Given a folder of runs, it ranks the watched jobs by the time that they lost waiting for data.
    """
    from ddp_bench.results.store.runs import load_run

    form = _choose_format(form, as_json, output)
    if form == "json" and len(runs) > 1:
        raise UserError("JSON holds one run: name one, or use --format csv or html for several.")
    paths = [Path(parse_path(run, "RUN")).expanduser() for run in runs]
    if output is None and form == "html":
        output = str((paths[0] if paths[0].is_dir() else paths[0].parent) / "report.html")
    if len(paths) == 1 and paths[0].is_dir() and not (paths[0] / "run.json").exists():
        from ddp_bench.results.reports.fleet import read_fleet
        from ddp_bench.results.reports.fleet_formats import render_fleet

        text = render_fleet(read_fleet(paths[0]), form, Path(output or "-").parent)
    else:
        text = _render([load_run(path) for path in paths], form)
    if output is None or output == "-":
        show(text)
        return
    target = Path(parse_path(output, "--output"))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise UserError(
            f"Cannot write {target}: {error.strerror}. Name another file with --output."
        ) from error
    if not as_json:
        show(escape.line(str(target)))


def _choose_format(form: str | None, as_json: bool, output: str | None) -> str:
    if form is None:
        return "json" if as_json else _FORMATS.get(Path(output or "").suffix.lower(), "table")
    form = parse_choice(_FORMATS.get(f".{form.lower()}", form), "--format", _FORMATS.values())
    if as_json and form != "json":
        raise UserError(f"--json and --format {form} exclude each other: give only one.")
    return form


def _render(runs: list["Run"], form: str) -> str:
    from ddp_bench.results.reports import csv, json, markdown, text

    if form == "html":
        from ddp_bench.results.reports.html import render_html  # matplotlib takes a second to load

        return render_html(runs)
    if form == "csv":
        return csv.render_csv(runs)
    each = {
        "table": text.render_run,
        "markdown": markdown.render_markdown,
        "json": json.render_json,
    }
    return "\n\n".join(map(each[form], runs))
