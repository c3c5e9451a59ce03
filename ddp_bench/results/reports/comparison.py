"""A comparison as text, Markdown or JSON, and the pytest fixture's summary."""

import json
import math
import textwrap
from collections.abc import Callable, Iterator, Sequence

from tabulate import tabulate

from ddp_bench.base import units
from ddp_bench.base.records.comparison import CaseComparison, Change, Comparison, Metric
from ddp_bench.base.records.trial import Trial
from ddp_bench.results.reports import escape

_METRICS: dict[Metric, tuple[str, Callable[[float], str]]] = {
    "samples_per_s": ("samples/s", units.rate),
    "calls_per_s": ("calls/s", units.rate),
    "cpu_s_per_sample": ("CPU per sample", units.duration),
    "peak_memory_bytes": ("peak memory", lambda value: units.size(round(value))),
}
_HEADER = ("metric", "base", "new", "change", "95% interval", "verdict")
_ALIGNS = ("left", "right", "right", "right", "right", "left")
_MOST_PLACES = 3
_MOST_MARKDOWN_CASES = 50  # GitHub refuses a comment of more than 65,536 characters


def comparison_json(comparison: Comparison) -> str:
    return json.dumps(json.loads(comparison.model_dump_json()), indent=2)


def comparison_text(comparison: Comparison) -> str:
    blocks = [_wrapped(f"{comparison.verdict}: {_headline(comparison)}")]
    blocks.append("\n".join(_wrapped(f"{title}: {text}") for title, text in _findings(comparison)))
    for case in comparison.cases:
        lines = [_wrapped(_case_line(case))] if len(comparison.cases) > 1 or case.changes else []
        if case.changes:
            lines.append(textwrap.indent(_table(case, "plain"), "  "))
        blocks.append("\n".join(lines))
    blocks.append("\n".join(map(_wrapped, _notes(comparison))))
    return "\n\n".join(filter(None, blocks))


def comparison_markdown(comparison: Comparison) -> str:
    blocks = [f"## Input pipeline: {comparison.verdict}", escape.markdown(_headline(comparison))]
    findings = (f"- **{title}:** {escape.markdown(text)}" for title, text in _findings(comparison))
    blocks.append("\n".join(findings))
    cases = sorted(comparison.cases, key=lambda case: case.verdict != comparison.verdict)
    for case in cases[:_MOST_MARKDOWN_CASES]:
        blocks.append(f"**{escape.markdown(_case_line(case))}**")
        if case.changes:
            blocks.append(_table(case, "pipe"))
    if left_out := cases[_MOST_MARKDOWN_CASES:]:
        blocks.append(f"And {units.count(len(left_out), 'more case')}: `--json` has them all.")
    blocks.append("\n".join(f"- {escape.markdown(note)}" for note in _notes(comparison)))
    return "\n\n".join(filter(None, blocks))


def benchmark_table(measured: Sequence[tuple[str, Trial]]) -> str:
    rows = [
        (
            escape.line(name),
            units.rate(trial.samples_per_s, trial.interval),
            units.margin(trial.samples_per_s, trial.interval),
            units.share(trial.data_wait),
            units.size(trial.peak_memory_bytes),
            units.share(trial.gpu_utilization),
            escape.line(trial.step),
        )
        for name, trial in measured
    ]
    header = ("test", "samples/s", "95%", "data wait", "peak memory", "step busy", "step")
    return tabulate(rows, header, colalign=("left", *["right"] * 5, "left"), disable_numparse=True)


def _headline(comparison: Comparison) -> str:
    """The report's first sentences: the change in speed, its reason, and how to learn more."""
    sentences = []
    if comparison.ratio is not None:
        sentences.append(_speed(comparison, comparison.ratio))
    if reason := comparison.reason:
        sentences.append(f"{reason[0].upper()}{reason[1:].rstrip('.')}.")
    if comparison.verdict == "inconclusive" and (more_s := comparison.more_seconds):
        remedy = "store runs with more observations"
        if any(case.pairs for case in comparison.cases):
            remedy = f"try --budget {math.ceil(((comparison.seconds or 0) + more_s) / 10) * 10}"
        sentences.append(f"It would need about {units.duration(more_s)} longer: {remedy}.")
    return " ".join(sentences)


def _speed(comparison: Comparison, ratio: float) -> str:
    """A sentence on how much faster or slower the new version is, set against the margin."""
    subject = "In the worst case, the new" if len(comparison.cases) > 1 else "The new"
    margin = f"the {comparison.margin * 100:g}% margin"
    low, high = comparison.interval or (0.0, math.inf)
    interval = f" ({_range(comparison.interval)})" if comparison.interval else ""
    if low <= 1 <= high:
        return f"{subject} version's speed differs by {_signed(ratio)}{interval}, against {margin}."
    change = f"{_signed(ratio).lstrip('+-')} {'slower' if ratio < 1 else 'faster'}{interval}"
    if comparison.verdict == "equivalent":
        return f"{subject} version is {change}, within {margin}."
    is_beyond = high < 1 - comparison.margin
    return f"{subject} version is {change}, {'beyond' if is_beyond else 'against'} {margin}."


def _findings(comparison: Comparison) -> Iterator[tuple[str, str]]:
    """Where the time went and whether the data changed, each with a title."""
    for stage in (comparison.stages or ())[:_MOST_PLACES]:
        change_s = stage.new_s - stage.base_s
        place = f"at {stage.where} ({stage.name})" if stage.where else f"in {stage.name}"
        if not stage.new_s:
            status = ", which is gone"
        elif not stage.base_s:
            status = ", which is new"
        else:
            status = ""
        amount = f"{'+' if change_s > 0 else '-'}{units.duration(abs(change_s))}"
        yield "Place", f"{amount} a sample {place}{status}."
    if comparison.data_note:
        yield "Data", f"{comparison.data}. {comparison.data_note}"


def _case_line(case: CaseComparison) -> str:
    after = f" after {units.count(len(case.pairs), 'pair')}" if case.pairs else ""
    return f"{case.name}: {case.verdict}{after}" + (f"; {case.reason}" if case.reason else "")


def _table(case: CaseComparison, form: str) -> str:
    return tabulate(map(_row, case.changes), _HEADER, form, colalign=_ALIGNS, disable_numparse=True)


def _row(change: Change) -> tuple[str, ...]:
    name, shown = _METRICS[change.metric]
    interval = _range(change.interval) if change.interval else units.NOT_MEASURED
    figures = shown(change.base), shown(change.new), _signed(change.ratio)
    return name, *figures, interval, change.verdict


def _notes(comparison: Comparison) -> Iterator[str]:
    yield f"Base: {comparison.base}. New: {comparison.new}."
    yield from comparison.notes


def _range(interval: tuple[float, float]) -> str:
    return f"{_signed(interval[0])} to {_signed(interval[1])}"


def _signed(ratio: float) -> str:
    return f"{ratio - 1:+.1%}" if ratio < 100 else "over 100×"


def _wrapped(text: str) -> str:
    return textwrap.fill(escape.line(text), 100, break_on_hyphens=False, break_long_words=False)
