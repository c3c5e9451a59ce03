"""Writes docs/reference.md from the docstrings of the public names. Run it after changing one."""

import inspect
from pathlib import Path

import griffe

import ddp_bench

PAGE = Path(__file__).parents[1] / "docs/reference.md"
MODULES = ddp_bench, ddp_bench.integrations, ddp_bench.samplers
INTRODUCTION = """\
# Python reference

<!-- scripts/write_reference.py makes this page from the docstrings. Edit those. -->

These are all the public names, besides the pytest fixture
[`loader_benchmark`](ci.md#benchmarks-in-pytest). `help()` shows the same text.
[Stored runs](reports.md#the-stored-format) describes the fields of a run."""


def sections_of(thing):
    return griffe.Docstring(inspect.getdoc(thing)).parse("google", warnings=False)


def joined(text):
    return " ".join(text.split())


def entry(module, name):
    """The paragraphs about one function or class."""
    thing = getattr(module, name)
    parameters = inspect.signature(thing).parameters.values()
    signature = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    yield f"### {name}"
    yield f"`{module.__name__}.{name}{signature}`"
    for section in sections_of(thing):
        match section.kind.value:
            case "text":
                yield section.value
            case "parameters":
                items = (f"- `{each.name}`: {joined(each.description)}" for each in section.value)
                yield "\n".join(items)
            case "returns":
                lines = inspect.getdoc(thing).partition("Returns:")[2].partition("\n\n")[0]
                yield f"**Returns:** {joined(lines)}"
            case "raises":
                for each in section.value:
                    yield f"**Raises `{each.annotation}`:** {joined(each.description)}"


def reference():
    paragraphs = [INTRODUCTION]
    for module in MODULES:
        paragraphs.append(f"## {module.__name__}")
        for name in module.__all__:
            paragraphs += entry(module, name)
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference())
