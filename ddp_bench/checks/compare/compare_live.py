"""Compares two versions of a pipeline by launching both on this machine."""

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ddp_bench.base.errors import UserError
from ddp_bench.base.location import PACKAGE_FOLDER
from ddp_bench.base.records.comparison import CaseComparison
from ddp_bench.base.records.options import Options
from ddp_bench.base.records.progress import Listener, Progress
from ddp_bench.checks.compare.base_command import in_tree
from ddp_bench.checks.compare.checkout import check_out
from ddp_bench.checks.compare.live_case import LiveCase
from ddp_bench.checks.compare.one_setting import case_name, case_of
from ddp_bench.checks.compare.source_tree import SourceTree
from ddp_bench.checks.compare.verdicts import RISK
from ddp_bench.checks.compare.version import Version, VersionFailed, VersionRunner
from ddp_bench.loader.inspection.factories import check_reference
from ddp_bench.trials.engine.cases import prepare_dataset
from ddp_bench.trials.ranks.command_spec import Command

CASE_BUDGET_S = 50.0  # the default time for each pipeline and number of ranks

CasesAndNotes = tuple[list[CaseComparison], list[str]]


@dataclass(frozen=True)
class _VersionPair:
    """The two versions of one pipeline."""

    label: str
    base: Version
    new: Version


def against_each_other(
    base: str, new: str, options: Options, margin: float, listener: Listener | None
) -> CasesAndNotes:
    """Compares two pipelines that are named as `--dataset` names them."""
    before, after = (Version(prepare_dataset(name), options) for name in (base, new))
    return _run([_VersionPair(new, before, after)], options, margin, listener)


def against_commit(
    sources: Sequence[str | Command],
    ref: str,
    options: Options,
    margin: float,
    listener: Listener | None,
) -> CasesAndNotes:
    """Compares each factory or command in the working tree with itself at the commit `ref`."""
    files = [_file(source) if isinstance(source, str) else None for source in sources]
    with check_out(ref, files[0].parent if files[0] else Path.cwd()) as checkout:
        old = SourceTree(checkout.repository, checkout.folder, PACKAGE_FOLDER.parent)
        present = SourceTree(checkout.repository, checkout.repository, PACKAGE_FOLDER.parent)
        for file in files:
            if file and not present.holds(file):
                raise UserError(f"{file} is not in {checkout.repository}: compare it on its own.")
        pairs = {
            str(source): _VersionPair(
                str(source), _version(source, options, old), _version(source, options, present)
            )
            for source in sources
        }
        cases, notes = _run(list(pairs.values()), options, margin, listener)
    return cases, [f"The base is commit {checkout.commit[:12]}.", *notes]


def _version(source: str | Command, options: Options, tree: SourceTree) -> Version:
    options = options.model_copy(update={"step": options.step and _moved(options.step, tree)})
    moved = in_tree(source, tree) if isinstance(source, Command) else _moved(source, tree)
    return Version(moved, options, tree)


def _file(reference: str) -> Path | None:
    """The file that a `file.py:name` reference is in, or None for `module:name`."""
    source, _ = check_reference(reference)
    return Path(source).resolve() if source.endswith(".py") else None


def _moved(reference: str, tree: SourceTree) -> str:
    file = _file(reference)
    return f"{tree.moved(file)}:{reference.rpartition(':')[2]}" if file else reference


def _run(
    pairs: Sequence[_VersionPair], options: Options, margin: float, listener: Listener | None
) -> CasesAndNotes:
    """Compares each pair at each number of ranks.

    The budget is for measuring only: launching and warming up do not use it.
    """
    planned = list(itertools.product(pairs, options.gpus or (1,)))
    left_s = options.budget or CASE_BUDGET_S * len(planned)
    cases: list[CaseComparison] = []
    notes: list[str] = []

    def tell(doing: str) -> None:
        if listener:
            listener(Progress(doing=f"{name}: {doing}"))

    for done, (pair, ranks) in enumerate(planned):
        name = pair.label
        step = str(case_of(pair.label, ranks, options).step)
        if not isinstance(pair.new.source, Command):
            name = case_name(pair.label, ranks, step)
        try:
            with ExitStack() as stack:
                base = stack.enter_context(closing(VersionRunner("base", pair.base, ranks)))
                new = stack.enter_context(closing(VersionRunner("new", pair.new, ranks)))
                tell("starting the new version")  # first, so that the user's own error is shown
                new.prepare()
                tell("starting the base version")
                base.prepare()
                name = case_name(pair.label, new.case.world_size, step)
                notes += _notes(pair.label, base, new)
                new.warm_up()
                base.warm_up()
                began = time.monotonic()
                live = LiveCase(
                    name,
                    base,
                    new,
                    launch_base_again=partial(_launched, pair.base, ranks),
                    margin=margin,
                    risk=RISK / len(planned),
                    budget_s=left_s / (len(planned) - done),
                    tell=tell,
                )
                case = live.run()
                notes += live.notes
                left_s = max(left_s - (time.monotonic() - began), 0)
        except VersionFailed as failure:
            case = CaseComparison(
                name=name,
                verdict="regressed" if failure.role == "new" else "incomparable",
                reason=f"the {failure.role} version did not run: {failure.reason}",
            )
        cases.append(case)
    return cases, notes


@contextmanager
def _launched(base: Version, ranks: int) -> Iterator[VersionRunner]:
    with closing(VersionRunner("base", base, ranks)) as runner:
        runner.prepare()
        yield runner


def _notes(label: str, base: VersionRunner, new: VersionRunner) -> Iterator[str]:
    """Says what was measured, and how the two versions' loaders differ."""
    if new.taken and base.taken:
        then = f" ({base.taken.name} in the base)" if base.taken.name != new.taken.name else ""
        yield (
            f"The script's set-up ran in both versions, and its training in neither. Measured: "
            f"the loader built at {new.taken.name}{then}."
        )
        yield from new.taken.other_loaders()
        if new.taken.single_reader:
            yield "Accelerate has rank 0 read for all ranks, so only its loader was measured."
    for what, before, after in (
        ("ranks", base.case.world_size, new.case.world_size),
        ("settings", base.settings, new.settings),
        ("batch size", base.spec.batch_size, new.spec.batch_size),
        ("batches in an epoch", base.spec.epoch_batches, new.spec.epoch_batches),
    ):
        if before != after:
            yield f"The {what} of {label} went from {before} to {after}."
