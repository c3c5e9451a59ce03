"""Fills in an HTML template, in which every value is escaped."""

from typing import Any

from ddp_bench.results.reports import escape


def render_page(template: str, **values: Any) -> str:
    import jinja2  # only a page needs it

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ddp_bench.results.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return escape.lines(environment.get_template(template).render(**values))
