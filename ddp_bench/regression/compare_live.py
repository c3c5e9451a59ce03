"""Two versions of a pipeline, each in a job of its own, taking turns on this machine."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from ddp_bench.data.factories import check_reference
from ddp_bench.engine.cases import prepare_dataset, use_cuda
from ddp_bench.engine.trial_runner import TrialRunner
from ddp_bench.errors import JobFailure, UserError
from ddp_bench.executors.local import LocalExecutor
from ddp_bench.regression.checkout import check_out
from ddp_bench.regression.one_setting import case_name, case_of, reading_of, settings_for
from ddp_bench.regression.paired_test import alternate
from ddp_bench.regression.source_tree import Tree
from ddp_bench.regression.verdicts import RISK
from ddp_bench.schema.comparison import CaseComparison, Reading
from ddp_bench.schema.options import Options
from ddp_bench.schema.progress import Listener, Progress

CASE_BUDGET_S = 50.0
# Short turns, so that both halves of a pair meet the same neighbours.
_SHORTEST_TURN_S, _LONGEST_TURN_S = 0.15, 0.5
_FEWEST_TURNS = 30

Outcome = tuple[list[CaseComparison], list[str]]  # the cases, and notes


@dataclass(frozen=True)
class _Version:
    dataset: str
    options: Options
    tree: Tree | None = None


def against_each_other(
    base: str, new: str, options: Options, margin: float, listener: Listener | None
) -> Outcome:
    before, after = (_Version(prepare_dataset(name), options) for name in (base, new))
    return _run([(new, before, after)], options, margin, listener)


def against_commit(
    names: Sequence[str], ref: str, options: Options, margin: float, listener: Listener | None
) -> Outcome:
    files = [_file(name) for name in names]
    with check_out(ref, files[0].parent if files[0] else Path.cwd()) as checkout:
        old = Tree(checkout.repository, checkout.folder)
        present = Tree(checkout.repository, checkout.repository)
        for file in files:
            if file and not present.holds(file):
                raise UserError(f"{file} is not in {checkout.repository}: compare it on its own.")
        old_options = options.model_copy(update={"step": options.step and _in(old, options.step)})
        rivals = [
            (name, _Version(_in(old, name), old_options, old), _Version(name, options, present))
            for name in dict.fromkeys(names)
        ]
        cases, notes = _run(rivals, options, margin, listener)
    return cases, [f"The base is commit {checkout.commit[:12]}.", *notes]


def _file(reference: str) -> Path | None:
    source, _ = check_reference(reference)
    return Path(source).resolve() if source.endswith(".py") else None


def _in(tree: Tree, reference: str) -> str:
    file = _file(reference)
    return f"{tree.moved(file)}:{reference.rpartition(':')[2]}" if file else reference


def _run(
    rivals: Sequence[tuple[str, _Version, _Version]],
    options: Options,
    margin: float,
    listener: Listener | None,
) -> Outcome:
    planned = [(*rival, ranks) for rival in rivals for ranks in options.gpus or (1,)]
    end = time.monotonic() + (options.budget or CASE_BUDGET_S * len(planned))
    cases: list[CaseComparison] = []
    notes: list[str] = []
    for done, (label, base, new, ranks) in enumerate(planned):
        name = case_name(label, ranks, str(case_of(label, ranks, options).step))
        deadline = time.monotonic() + (end - time.monotonic()) / (len(planned) - done)

        def tell(doing: str, name: str = name) -> None:
            if listener:
                left_s = max(end - time.monotonic(), 0)
                listener(Progress(doing=f"{name}: {doing}", seconds_left=left_s))

        try:
            with ExitStack() as stack:
                before = stack.enter_context(closing(_Side("base", base, ranks, tell)))
                after = stack.enter_context(closing(_Side("new", new, ranks, tell)))
                after.prepare(deadline)  # first, so that the user's own slip is what they hear of
                before.prepare(deadline)
                after.turn_s = before.turn_s
                notes += _differences(label, before, after)
                risk = RISK / len(planned)
                case = alternate(
                    name, before.read, after.read, margin=margin, deadline=deadline, risk=risk
                )
        except _Crash as crash:
            case = CaseComparison(
                name=name,
                verdict="regressed" if crash.role == "new" else "incomparable",
                reason=f"the {crash.role} version did not run: {crash.reason}",
            )
        cases.append(case)
    return cases, notes


def _differences(label: str, base: "_Side", new: "_Side") -> Iterator[str]:
    for what, before, after in (
        ("settings", base.settings, new.settings),
        ("batch size", base.pipeline.batch_size, new.pipeline.batch_size),
        ("batches in an epoch", base.pipeline.epoch_batches, new.pipeline.epoch_batches),
    ):
        if before != after:
            yield f"The {what} of {label} went from {before} to {after}."


class _Crash(Exception):
    def __init__(self, role: str, reason: str) -> None:
        self.role, self.reason = role, reason


class _Side:
    """One version's ranks. They begin to launch at once, so both sides launch together."""

    def __init__(
        self, role: str, version: _Version, ranks: int, tell: Callable[[str], None]
    ) -> None:
        self._role, self._version, self._tell, self._turns = role, version, tell, 0
        options = version.options
        with self._blamed():
            self._case = case_of(version.dataset, ranks, options)
        tell("starting both versions")
        self._job = LocalExecutor(ranks, cuda=use_cuda(options), timeout_s=options.timeout)
        self._job.start()

    def prepare(self, deadline: float) -> None:
        with self._blamed():
            if tree := self._version.tree:
                self._job.call(lambda rank: tree.enter())
            self._runner = TrialRunner(self._job, self._case)
            self.pipeline = self._runner.prepare()
            self.settings = settings_for(self._version.options, self.pipeline.own_settings)
            self._runner.observe(self.settings, _SHORTEST_TURN_S)  # warms it up
        turn_s = (deadline - time.monotonic()) / _FEWEST_TURNS
        self.turn_s = min(max(turn_s, _SHORTEST_TURN_S), _LONGEST_TURN_S)

    def read(self) -> Reading:
        self._turns += 1
        self._tell(f"pair {self._turns}")
        with self._blamed():
            return reading_of(self._runner.observe(self.settings, self.turn_s))

    def close(self) -> None:
        self._job.close()

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except JobFailure as failure:
            raise _Crash(self._role, failure.reason) from failure
        except UserError as error:
            tree = self._version.tree
            if tree is None or tree.folder == tree.repository:
                raise
            # Nobody can mend a commit, so this is no bad input. Its folder will soon be gone.
            raise _Crash(self._role, str(error).replace(f"{tree.folder}/", "")) from error
