"""`audit`: does every rank get the data it should?"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any, get_args

from ddp_bench.base.errors import UserError
from ddp_bench.base.records.audit import Audit, Kind, Unchecked
from ddp_bench.base.records.case import Case
from ddp_bench.base.records.options import Options, parse_options
from ddp_bench.base.records.parsing import flag_name
from ddp_bench.base.records.synthetic import is_synthetic
from ddp_bench.checks.compare.one_setting import settings_for
from ddp_bench.loader.inspection.factories import call_factory
from ddp_bench.trials.datasets.names import is_image_dataset
from ddp_bench.trials.engine import cases
from ddp_bench.trials.ranks.command import CommandExecutor, taken_loader
from ddp_bench.trials.ranks.command_spec import Command
from ddp_bench.trials.ranks.launcher import open_launcher

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from ddp_bench.trials.measure.rank import Rank

_RANKS = 2  # the fewest on which a split can go wrong


def audit(
    loader: Iterable[Any] | str | None = None,
    *,
    group: ProcessGroup | None = None,
    dataset: str | None = None,
    command: str | Sequence[str] | None = None,
    gpus: int | None = None,
    batch_size: int | None = None,
    num_workers: int | None = None,
    timeout: float | str | None = None,
    strict: bool = False,
    allow: str | Iterable[str] = (),
) -> Audit | None:
    """Checks that each rank and worker gets the data that it should.

    Give it one of `loader`, `dataset` and `command`.

    Args:
        loader: Inside a job: its DataLoader, on every rank. The loader is left untouched. With
            `command`: the line that builds the loader to check, as "train.py:88".
        group: The process group of the ranks that share the loader. The default is all ranks.
        dataset: A function that returns the loader, as "data.py:train_loader".
        command: Your launch line. It runs until it asks its training loader for a batch.
        gpus: With `dataset`: the number of ranks to start. They need no GPU. The default is 2.
        batch_size: With `dataset`: the samples in each rank's batch.
        num_workers: Replaces the loader's own setting.
        timeout: The seconds after which a read has hung. The default is 120.
        strict: Whether a check that could not run makes `ok` false.
        allow: Kinds of finding that are still reported, but do not make `ok` false.

    Returns:
        A record with `ok`, `findings` (each with `kind`, `severity`, `count`, `message`, `example`
        and `remedy`) and `unchecked` (each with `kind` and `reason`). With `dataset` under
        `torchrun`, all ranks but 0 get None.

    Raises:
        ValueError: An argument is wrong, or it is unclear which of the command's loaders trains.
    """
    flags = {"dataset": dataset, "gpus": gpus, "batch_size": batch_size, "num_workers": num_workers}
    options = parse_options({**flags, "timeout": timeout})
    if loader is None or isinstance(loader, str):
        return run_audit(options, Command.of(command, loader), strict, allow)
    flags["command"] = None if command is None else "given"
    if given := next((name for name, value in flags.items() if value is not None), None):
        raise UserError(f"audit(loader) checks the loader as it is in this job: drop {given}.")
    gate = _gate(strict, allow)
    return _audit_here(loader, group, options.timeout).model_copy(update=gate)


def run_audit(
    options: Options, command: Command | None, strict: bool, allow: str | Iterable[str]
) -> Audit | None:
    """Audits a factory's or a command's loader on ranks of its own. It is the `audit` command."""
    gate = _gate(strict, allow)
    found = _audit_elsewhere(options, command)
    return found and found.model_copy(update=gate)


def _gate(strict: bool, allow: str | Iterable[str]) -> dict[str, Any]:
    """The fields of an `Audit` that decide whether it passes."""
    given = [allow] if isinstance(allow, str) else allow
    kinds = dict.fromkeys(kind.strip() for each in given for kind in str(each).split(","))
    for kind in kinds:
        if kind not in get_args(Kind):
            raise UserError(f"--allow takes one of {', '.join(get_args(Kind))}, not {kind!r}.")
    return {"strict": strict, "allowed": tuple(kinds)}


def _audit_elsewhere(options: Options, command: Command | None) -> Audit | None:
    """Checks the options, starts the ranks and audits there.

    None on all ranks but 0 of torchrun.
    """
    if not command and "dataset" not in options.model_fields_set:
        raise UserError(
            "There is nothing to audit: give -- and your command, --dataset file.py:factory, "
            "or a loader."
        )
    for name in ("dataset", "gpus", "batch_size", "num_workers"):
        if name not in options.model_fields_set:
            continue
        if command and name != "num_workers":
            raise UserError(f"The command sets its own {flag_name(name)}: leave it out.")
        if len(getattr(options, name)) > 1:
            raise UserError(f"audit takes one {flag_name(name)}: run it once for each.")
    if command:
        return _audit_command(command, options)
    with open_launcher() as launcher:
        if launcher is None:
            return None
        ranks = options.gpus or (launcher.size or _RANKS,)
        # It reads data and needs no GPU, so any number of ranks can be tried on any machine.
        (case,) = cases.plan(
            options.model_copy(update={"gpus": ranks, "emulate": "a100"}), launcher
        )
        executor = launcher.job(case)
        cases.prepare_dataset(case.dataset)
        return executor.call(lambda rank: _audit_factory(rank, case, options))[0]


def _audit_command(command: Command, options: Options) -> Audit:
    """Runs the user's command until it asks its training loader for a batch, and audits that."""
    with closing(CommandExecutor(command, timeout_s=options.timeout)) as executor:
        executor.start()
        taken = executor.taken
        found = executor.call(
            lambda rank: _audit_on(
                rank, taken_loader(), None, options, taken.name, taken.single_reader
            )
        )[0]
    assert found is not None
    notes = (
        "The script's set-up ran, and its training did not.",
        *taken.other_loaders(),
        *found.notes,
    )
    gaps = (
        Unchecked(
            kind="overlap", reason=f"{name} may feed the training too: name it with --loader."
        )
        for name in taken.may_train
    )
    return found.model_copy(update={"notes": notes, "unchecked": (*found.unchecked, *gaps)})


def _audit_factory(rank: Rank, case: Case, options: Options) -> Audit | None:
    """On each rank: builds the loader from `--dataset`, and audits it."""
    from ddp_bench.loader.inspection.wrappers import single_reader, unwrap
    from ddp_bench.trials.datasets.sources import build_loader, open_source

    is_factory = not (is_synthetic(case.dataset) or is_image_dataset(case.dataset))
    # `open_source` would unwrap a factory's result, and the audit needs the wrapper too.
    outer = call_factory(case.dataset) if is_factory else open_source(case.dataset)
    inner = unwrap(outer)
    loader = build_loader(inner, case, rank.rank, rank.world_size)
    wrapper = None if inner is outer else outer
    return _audit_on(rank, loader, wrapper, options, case.dataset, bool(single_reader(outer)))


def _audit_on(
    rank: Rank, loader: Any, wrapper: Any, options: Options, name: str, single_reader: bool
) -> Audit | None:
    """On each rank: reads the loader and gathers the evidence. Rank 0 returns the verdict."""
    from ddp_bench.checks.audit.collect import EvidenceCollector
    from ddp_bench.checks.audit.judge import judge
    from ddp_bench.loader.inspection import loaders

    loader = loaders.with_settings(loader, settings_for(options, loaders.settings_of(loader)))
    # Each read gives up before the executor's hang detector would, so the rest is still judged.
    collector = EvidenceCollector(loader, 0.9 * options.timeout, wrapper=wrapper, tick=rank.tick)
    evidence = collector.gather(rank.gather, single_reader)
    return None if rank.rank else judge(evidence, name)


def _audit_here(outer: Any, group: ProcessGroup | None, timeout_s: float) -> Audit:
    """Audits a loader inside the user's running job. Every rank returns the same verdict."""
    from torch.utils.data import DataLoader

    from ddp_bench.checks.audit.collect import MAX_READS, EvidenceCollector
    from ddp_bench.checks.audit.judge import judge
    from ddp_bench.loader.inspection.wrappers import single_reader, unwrap
    from ddp_bench.trials.ranks.control_group import ControlGroup

    if not isinstance(loader := unwrap(outer), DataLoader):
        raise UserError(
            f"audit takes a DataLoader, not {type(loader).__name__}: pass the job's own."
        )
    with closing(ControlGroup.join(group, timeout_s, "audit")) as control:
        collector = EvidenceCollector(loader, timeout_s, wrapper=None if loader is outer else outer)
        gather = partial(control.gather, timeout_s=MAX_READS * timeout_s)
        return judge(collector.gather(gather, bool(single_reader(outer))))
