"""A run as a sequence of sections, which the terminal and Markdown each format in their own way."""

from collections.abc import Iterator
from dataclasses import dataclass

from ddp_bench.base.records.run import Diagnosis, Recommendation, Run
from ddp_bench.results.reports import pipelines, sentences, tables, watched
from ddp_bench.results.reports.answer import answer_of
from ddp_bench.results.reports.cases import case_name, cases_of, dataset_is_emulated
from ddp_bench.results.reports.recommendations import advice, what_if
from ddp_bench.results.reports.tables import Table


@dataclass(frozen=True)
class Section:
    """One section of a report, in a form that any format can show. Its parts come in this order."""

    title: str = ""
    table: Table | None = None
    arguments: str = ""  # one line of Python, which may be wrapped
    paragraphs: tuple[str, ...] = ()
    steps: tuple[str, ...] = ()  # a numbered list
    bullets: tuple[str, ...] = ()
    closing: str = ""
    code: str = ""  # shown as it is
    continues: bool = False  # it is a further part of the section before


def lead(run: Run) -> Section:
    """The section that opens every report: the answer."""
    answer = answer_of(run)
    nothing = " Nothing to do." if answer.is_fine and not answer.actions else ""
    steps = tuple(map(str, answer.actions))
    why = answer.why and f"Why: {answer.why}"
    return Section(paragraphs=(answer.verdict + nothing,), steps=steps, closing=why)


def measured(run: Run) -> Iterator[Section]:
    """The sections that `sweep` and `tune` print when they end."""
    yield lead(run)
    yield _preface(run)
    yield from _watched_loaders(run) if run.loaders else _measured_cases(run)
    yield from _picks(run)
    if scalings := sentences.scalings(run):
        yield Section("Scaling", bullets=tuple(scalings))
    for title, table in (tables.strategies(run) | pipelines.ranking(run)).items():
        yield Section(title, table)
    if notes := pipelines.notes(run):
        yield Section(paragraphs=tuple(notes))
    if slowest := sentences.slowest_node(run):
        yield Section(paragraphs=(slowest,))
    yield from _warnings(run)


def whole_run(run: Run) -> Iterator[Section]:
    """Every section, as `report` shows them."""
    yield from measured(run)
    yield from _diagnoses(run)
    for title, code in pipelines.code(run).items():
        yield Section(title, code=code)


def recommendations(run: Run) -> Iterator[Section]:
    """The sections that `recommend` prints."""
    yield lead(run)
    yield _preface(run)
    yield from _picks(run)
    yield from _warnings(run)


def _preface(run: Run) -> Section:
    """Says where the run was measured, and what limits its figures."""
    nodes = f"the first of {len(run.nodes)} nodes: " if len(run.nodes) > 1 else ""
    machine = f"Measured on {nodes}{sentences.hardware(run.machine)}."
    cache = [str(run.decoded_cache)] if run.decoded_cache else []
    return Section(paragraphs=(machine, *sentences.caveats(run), *cache))


def _measured_cases(run: Run) -> Iterator[Section]:
    cases = cases_of(run)
    last = next((case for case in reversed(cases) if case.ranked), None)
    for case in cases:
        yield Section(
            case.title,
            tables.ranking(case) if case.ranked else None,
            paragraphs=(tables.legend(cases),) if case is last else (),
            bullets=tuple(sentences.failures(case)),
        )


def _watched_loaders(run: Run) -> Iterator[Section]:
    for view in watched.loaders_of(run):
        facts = tuple(watched.facts(view))
        changes = tuple(watched.changes(view))
        yield Section(view.title, watched.table(view), paragraphs=facts, bullets=changes)
    yield Section(paragraphs=(watched.LEGEND,))


def _picks(run: Run) -> Iterator[Section]:
    """A section for each recommendation."""
    titles = {id(case.recommendation): case.title for case in cases_of(run)}
    for pick in run.recommendations:
        name = _subject(run, pick) if pick.loader else titles.get(id(pick), _subject(run, pick))
        said = advice(run, pick)
        if said.arguments:
            paragraphs = tuple(filter(None, ("; ".join(said.gains), said.flags)))
            yield Section(
                f"Recommended for {name}", arguments=said.arguments, paragraphs=paragraphs
            )


def _warnings(run: Run) -> Iterator[Section]:
    if warnings := sentences.warnings(run):
        yield Section("Warnings", bullets=tuple(warnings))


def _diagnoses(run: Run) -> Iterator[Section]:
    """A section for each diagnosis, and one for each of its what-ifs. Code is shown only once."""
    code_shown: set[str] = set()
    for diagnosis in run.diagnoses:
        if not (diagnosis.findings or diagnosis.remedies or diagnosis.what_ifs):
            continue
        emulated = dataset_is_emulated(run, diagnosis.dataset)
        title = f"Diagnosis for {_subject(run, diagnosis)}"
        if emulated:
            title += " (emulated)"
        yield Section(title, bullets=sentences.diagnosed(diagnosis))
        for change in diagnosis.what_ifs:
            code = change.code if change.code and change.code not in code_shown else ""
            code_shown.add(code)
            yield Section(paragraphs=(what_if(change, emulated),), code=code, continues=True)


def _subject(run: Run, about: Recommendation | Diagnosis) -> str:
    """The name of the loader or case that a recommendation or a diagnosis is about."""
    labels = {history.loader: history.label for history in run.loaders}
    return (
        labels.get(about.loader or "")
        or about.loader
        or case_name(run, about.dataset, about.world_size)
    )
