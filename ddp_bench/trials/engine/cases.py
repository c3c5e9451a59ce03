"""Turns a command's options into the cases that it measures.

A case is one dataset at one number of ranks, with one batch size, step and training variant. Each
gets its own grid of loader settings, and its own recommendation.
"""

import itertools
from importlib.util import find_spec

from ddp_bench.base import units
from ddp_bench.base.errors import UserError
from ddp_bench.base.records.case import Case, StepSpec, Variant
from ddp_bench.base.records.options import Options
from ddp_bench.base.records.progress import Listener
from ddp_bench.base.records.synthetic import is_synthetic, parse_recipe
from ddp_bench.base.telemetry.gpus import busy_gpus, visible_gpus
from ddp_bench.base.telemetry.limits import memory_available, usable_cores
from ddp_bench.loader.inspection.factories import check_reference
from ddp_bench.trials.datasets.names import image_root, is_image_dataset
from ddp_bench.trials.ranks.launcher import Launcher

BATCH_SIZE = 64
_RANK_BYTES = 250 * 2**20  # the least that a process with torch in it takes


def step_spec(options: Options) -> StepSpec:
    """The step that the options ask for.

    By default it is a ResNet-50, emulated if there is no GPU.
    """
    spec = _step_kind(options)
    if options.step_cpu is None:
        return spec
    if spec.kind != "emulated":
        raise UserError("--step-cpu describes an emulated step: add --step-time or --emulate.")
    if spec.seconds and options.step_cpu > spec.seconds:
        raise UserError("--step-cpu is a part of --step-time, so it cannot be longer: lower it.")
    return spec.model_copy(update={"cpu_seconds": options.step_cpu})


def _step_kind(options: Options) -> StepSpec:
    if options.step:
        check_reference(options.step)
        return StepSpec(kind="user", name=options.step)
    if options.step_time:
        return StepSpec(kind="emulated", seconds=options.step_time)
    if options.model == "none":
        return StepSpec()
    if options.model or (visible_gpus() and not options.emulate):
        return StepSpec(kind="model", name=options.model or "resnet50")
    return StepSpec(kind="emulated", name=options.emulate or "a100")


def use_cuda(options: Options) -> bool:
    return bool(visible_gpus()) and step_spec(options).kind != "emulated"


def check_dataset(name: str) -> None:
    """Refuses a `--dataset` that names nothing. It reads no data."""
    if is_synthetic(name):
        parse_recipe(name)
    elif not is_image_dataset(name):
        if ":" not in name:
            raise UserError(
                f"--dataset {name} is no folder: give synthetic, imagenet-style, an image "
                "folder, or file.py:factory."
            )
        check_reference(name)


def prepare_dataset(name: str, listener: Listener | None = None) -> str:
    """Does once what every rank would otherwise do: generating images, or listing them."""
    check_dataset(name)
    if name == "imagenet-style":
        image_root(name, listener)
    elif is_image_dataset(name):
        from ddp_bench.trials.datasets.image_index import ensure_index

        ensure_index(image_root(name))
    return name


def doublings(most: int) -> tuple[int, ...]:
    """The powers of two up to `most`, and `most` itself."""
    return tuple(sorted({*(2**power for power in range(most.bit_length())), most}))


def check_ranks(ranks: int, options: Options) -> None:
    """Refuses more ranks than this machine has free GPUs or memory for."""
    if use_cuda(options):
        if ranks > (found := len(visible_gpus())):
            raise UserError(
                f"--gpus {ranks} is more than the {found} visible: ask for fewer, or use "
                "--emulate, which needs none."
            )
        _refuse_busy(busy_gpus(ranks), options)
    if ranks * _RANK_BYTES > memory_available():
        raise UserError(
            f"--gpus {ranks} needs over {ranks * _RANK_BYTES / 1e9:.1f} GB of memory for the "
            f"ranks alone, and {memory_available() / 1e9:.1f} GB is free: ask for fewer."
        )


def _refuse_busy(busy: list[str], options: Options) -> None:
    if busy and not options.allow_busy_gpus:
        raise UserError(
            f"{busy[0].rstrip('.')}. Measuring would slow that job and spoil the figures: choose "
            "others with CUDA_VISIBLE_DEVICES, or pass --allow-busy-gpus."
        )


def variants(options: Options, dataset: str) -> list[Variant]:
    """Every combination of the strategy axes. The first has each axis's first value."""
    axes = {name: getattr(options, name) or (None,) for name in Variant.model_fields}
    if len(options.batch_size) < 2:
        axes["batch_size"] = (None,)
    if not is_image_dataset(dataset):
        axes["pipeline"] = (None,)
    combinations = [
        Variant(**dict(zip(axes, values, strict=True)))
        for values in itertools.product(*axes.values())
    ]
    return [variant for variant in combinations if not _meaningless(variant)] or combinations


def _meaningless(variant: Variant) -> bool:
    """Whether it combines DataParallel with an option that only DDP has."""
    of_ddp = variant.comm_hook not in (None, "none") or variant.find_unused_parameters
    return variant.parallel == "dp" and bool(of_ddp)


def plan(options: Options, launcher: Launcher) -> list[Case]:
    """Lists the cases, in the order that launches ranks least often. It refuses bad input first."""
    step = step_spec(options)
    if step.kind == "emulated":
        _refuse_unmeasurable(options)
    for name in options.dataset:
        check_dataset(name)
    _check_pipelines(options)
    counts = _gpu_counts(options, launcher)
    launcher.cuda = use_cuda(options)
    launcher.timeout_s = options.timeout
    by_dataset = {name: variants(options, name) for name in options.dataset}
    launches = dict.fromkeys((v.env, v.parallel) for v in itertools.chain(*by_dataset.values()))
    planned = [
        Case(
            dataset=dataset,
            world_size=count,
            batch_size=_batch_size(options, variant, count),
            step=step,
            variant=variant,
            page_cache=options.page_cache,
        )
        for count in counts
        for launch in launches
        for dataset in options.dataset
        for variant in by_dataset[dataset]
        if (variant.env, variant.parallel) == launch
    ]
    for case in planned:
        _check_step_cpu(case)
    return planned


def _batch_size(options: Options, variant: Variant, ranks: int) -> int:
    """One rank's batch size."""
    share = (options.global_batch_size or 0) // ranks
    return share or variant.batch_size or next(iter(options.batch_size), BATCH_SIZE)


def _check_step_cpu(case: Case) -> None:
    """Refuses a `--step-cpu` that is longer than the emulated step at this batch size."""
    step = case.step
    if step.cpu_seconds and step.cpu_seconds > (step_s := step.emulated_s(case.batch_size)):
        raise UserError(
            f"--step-cpu is a part of the step, which takes {units.duration(step_s)} on the "
            f"emulated {step.name} at a batch of {case.batch_size}: lower it, or give "
            "--step-time or a larger --batch-size."
        )


def _check_pipelines(options: Options) -> None:
    if options.pipeline and not any(map(is_image_dataset, options.dataset)):
        raise UserError(
            "--pipeline compares our own image pipelines: give --dataset imagenet-style or an "
            "image folder. Without the flag, the diagnosis tries changes to your own pipeline."
        )
    if "spdl" in options.pipeline and not find_spec("spdl"):
        raise UserError(
            "--pipeline spdl needs SPDL, and Python 3.11 or later: pip install spdl-core, or "
            "leave it out."
        )


def _gpu_counts(options: Options, launcher: Launcher) -> tuple[int, ...]:
    """The numbers of ranks to measure, checked against this machine or the launcher's job."""
    gpus = len(visible_gpus())
    job_size = launcher.size
    defaults = doublings(job_size or gpus or min(2, max(1, int(usable_cores()))))
    # By default, leave out the counts that do not divide a global batch size.
    counts = options.gpus or tuple(n for n in defaults if not (options.global_batch_size or 0) % n)
    if job_size is None:
        check_ranks(max(counts), options)
    elif max(counts) > job_size:
        raise UserError(
            f"--gpus {max(counts)} is more than the job's {job_size} ranks: ask for fewer."
        )
    elif any(options.env) or "dp" in options.parallel:
        raise UserError(
            "--env and --parallel dp need ranks of their own: run without torchrun or srun."
        )
    elif use_cuda(options):
        used = (busy for first, busy in launcher.busy_gpus.items() if first < max(counts))
        _refuse_busy([message for busy in used for message in busy], options)
        launcher.check_gpus(max(counts))
    return counts


def _refuse_unmeasurable(options: Options) -> None:
    """Refuses the flags whose effect an emulated step cannot show."""
    asked = {
        "--precision": set(options.precision) - {"off"},
        "--comm-hook": set(options.comm_hook) - {"none"},
        "--find-unused-parameters": any(options.find_unused_parameters),
        "--parallel dp": "dp" in options.parallel,
    }
    if flag := next((flag for flag, values in asked.items() if values), None):
        raise UserError(
            f"The emulated accelerator cannot measure {flag}, and we do not model it: "
            "use a real --model, or drop the flag."
        )
