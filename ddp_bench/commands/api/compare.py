"""`compare`: says whether the input pipeline got slower."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ddp_bench.base.errors import UserError
from ddp_bench.base.records import parsing
from ddp_bench.base.records.comparison import CaseComparison, Comparison
from ddp_bench.base.records.options import parse_options
from ddp_bench.base.records.progress import Listener
from ddp_bench.checks.compare import compare_live, compare_stored
from ddp_bench.checks.compare.verdicts import worst
from ddp_bench.trials.ranks.command_spec import Command

_ONE_VALUE = ("batch_size", "num_workers", "prefetch_factor", "persistent_workers", "pin_memory")
_SET_BY_COMMAND = {"gpus", "batch_size", "global_batch_size"}


def compare(
    *targets: str | os.PathLike[str],
    dataset: str | Sequence[str] = (),
    command: str | Sequence[str] | None = None,
    loader: str | None = None,
    base_ref: str | None = None,
    gpus: int | str | Iterable[int] | None = None,
    margin: float | str = 0.05,
    strict: bool = False,
    same_data: bool = False,
    budget: float | str | None = None,
    timeout: float | str | None = None,
    batch_size: int | None = None,
    global_batch_size: int | None = None,
    num_workers: int | None = None,
    prefetch_factor: int | None = None,
    persistent_workers: bool | None = None,
    pin_memory: bool | None = None,
    model: str | None = None,
    step: str | None = None,
    step_time: float | str | None = None,
    step_cpu: float | str | None = None,
    emulate: str | None = None,
) -> Comparison:
    """Says whether a new version of a pipeline is slower, where, and whether its data changed.

    For example: `assert compare("data.py:train_loader", base_ref="main").passed`.

    Args:
        *targets: Two pipelines, such as "old.py:loader" and "new.py:loader", or two stored runs.
            The base comes first. With `base_ref`, one or more pipelines.
        dataset: More pipelines, as if they were among `targets`.
        command: With `base_ref`: your launch line. It runs until it asks its training loader for a
            batch, and that loader is measured.
        loader: Which of the command's loaders to measure, as "train.py:88", if that is unclear.
        base_ref: The git commit to compare the working tree with.
        gpus: The numbers of ranks to compare at.
        margin: The slowdown that is allowed, as 0.05 or "5%".
        strict: Whether an inconclusive comparison fails.
        same_data: Whether different batches fail.
        budget: The most seconds to spend on measuring. The default is 50 for each case.
        timeout: The seconds without progress after which a version has hung. The default is 120.
        batch_size: The samples in each rank's batch, for a Dataset.
        global_batch_size: The samples in all ranks' batches together, in place of `batch_size`.
        num_workers: Replaces the loader's own setting in both versions.
        prefetch_factor: Replaces the loader's own setting in both versions.
        persistent_workers: Replaces the loader's own setting in both versions.
        pin_memory: Replaces the loader's own setting in both versions.
        model: A torchvision model to train on the batches. By default there is no step.
        step: Your own step, as "file.py:factory".
        step_time: The length of an emulated step.
        step_cpu: The part of an emulated step in which the CPU works.
        emulate: The card whose step to emulate: "v100", "a100" or "h100".

    Returns:
        A record with `passed` (whether CI should go on), `verdict`, `ratio` (the new samples/s over
        the base's), its `interval`, `stages` (the places whose cost changed, each with `where`,
        `base_s` and `new_s`), `data` ("same", "changed" or "unknown") and `data_note`.

    Raises:
        ValueError: An argument is wrong, or the commit is not there. A version that crashes is no
            error, but a verdict.
    """
    flags = {
        "gpus": gpus,
        "budget": budget,
        "timeout": timeout,
        "batch_size": batch_size,
        "global_batch_size": global_batch_size,
        "num_workers": num_workers,
        "prefetch_factor": prefetch_factor,
        "persistent_workers": persistent_workers,
        "pin_memory": pin_memory,
        "model": model,
        "step": step,
        "step_time": step_time,
        "step_cpu": step_cpu,
        "emulate": emulate,
    }
    named = [*targets, *parsing.as_list(dataset, "dataset")]
    launch = Command.of(command, loader)
    return run_compare(
        named, flags, launch, base_ref=base_ref, margin=margin, strict=strict, same_data=same_data
    )


def run_compare(
    targets: Sequence[object],
    flags: Mapping[str, Any],
    command: Command | None = None,
    *,
    base_ref: str | None,
    margin: object,
    strict: bool,
    same_data: bool,
    listener: Listener | None = None,
) -> Comparison:
    """The body of `compare`, which the command line shares.

    It chooses among four forms: a command against a commit, factories against a commit, two stored
    runs, and two pipelines.
    """
    started = time.monotonic()
    names = [parsing.parse_path(target, "What to compare") for target in targets]
    share = parsing.parse_share(margin, "--margin")
    if not 0 < share < 1:
        raise parsing.refusal("--margin", margin, "give a share above 0 and below 100%, such as 5%")
    options = parse_options(flags)
    for key in _ONE_VALUE:
        if len(getattr(options, key)) > 1:
            flag = parsing.flag_name(key)
            raise UserError(f"compare takes one value for {flag}: run once for each.")
    are_stored = [compare_stored.is_stored(name) for name in names]

    if command:
        if base_ref is None or names:
            raise UserError(
                "compare runs a command in the working tree and in a commit, and takes nothing "
                "else to compare: for example, compare --base-ref main -- python train.py."
            )
        if fixed := sorted(options.model_fields_set & _SET_BY_COMMAND):
            raise UserError(
                f"The command sets its own {parsing.flag_name(fixed[0])}: leave it out."
            )
        base = base_ref
        new = "working tree"
        cases, notes = compare_live.against_commit([command], base_ref, options, share, listener)
    elif base_ref is not None and names and not any(are_stored):
        base = base_ref
        new = "working tree"
        cases, notes = compare_live.against_commit(names, base_ref, options, share, listener)
    elif base_ref is not None or len(names) != 2:
        raise UserError(
            "compare needs two pipelines, two stored runs, or a pipeline and --base-ref: "
            "for example, compare data.py:train_loader --base-ref main."
        )
    elif any(are_stored):
        base, new = names
        if same_data:
            raise UserError("A stored run holds no batches: --same-data needs two pipelines.")
        if unusable := sorted(options.model_fields_set - {"budget", "timeout"}):
            flag = parsing.flag_name(unusable[0])
            raise UserError(f"{flag} cannot change a stored run: leave it out.")
        cases, notes = compare_stored.compare_files(base, new, share)
    else:
        base, new = names
        cases, notes = compare_live.against_each_other(base, new, options, share, listener)

    deciding = worst(cases)
    rate = deciding.changes[0] if deciding.changes else None
    passing = {"improved", "equivalent"} if strict else {"improved", "equivalent", "inconclusive"}
    by_data = min(cases, key=lambda case: ("changed", "unknown", "same").index(case.data))
    # Data that could not be compared is no proof, but only --strict fails what is merely unproven.
    data_fails = same_data and (by_data.data == "changed" or (strict and by_data.data == "unknown"))
    return Comparison(
        base=base,
        new=new,
        verdict=deciding.verdict,
        ratio=rate.ratio if rate else None,
        interval=rate.interval if rate else None,
        reason=deciding.reason,
        more_seconds=_more_seconds(cases),
        data=by_data.data,
        data_note=by_data.data_note,
        stages=deciding.stages,
        margin=share,
        passed=deciding.verdict in passing and not data_fails,
        seconds=time.monotonic() - started,
        cases=tuple(cases),
        notes=tuple(dict.fromkeys(notes)),
    )


def _more_seconds(cases: Sequence[CaseComparison]) -> float | None:
    return sum(case.more_seconds or 0 for case in cases) or None
