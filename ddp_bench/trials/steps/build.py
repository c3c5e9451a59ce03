"""From a case to its step. Each kind is imported when wanted, as torchvision takes seconds."""

import gc

import torch

from ddp_bench.base.errors import UserError
from ddp_bench.base.records.case import Case
from ddp_bench.trials.steps.step import Step


def build_step(case: Case, device: torch.device) -> Step:
    """All ranks call this together, since wrapping a model in DDP is a collective."""
    if case.step.kind == "emulated":
        from ddp_bench.trials.steps.emulated import EmulatedStep

        return EmulatedStep(case)

    _refuse_idle_axes(case)
    if case.step.kind == "none":
        return Step()

    gc.collect()  # an earlier case's model would count towards this one's memory
    if case.step.kind == "user":
        from ddp_bench.trials.steps.user import UserStep

        return UserStep(case, device)

    from ddp_bench.trials.steps.model import ModelStep

    return ModelStep(case, device)


def _refuse_idle_axes(case: Case) -> None:
    """Refuses an option that this step would ignore, so that no row is labelled with it."""
    variant = case.variant
    kind = case.step.kind
    of_ddp = {
        "--comm-hook": variant.comm_hook not in (None, "none"),
        "--find-unused-parameters": bool(variant.find_unused_parameters),
    }
    if kind == "model":
        idle = of_ddp if variant.parallel == "dp" else {}
        remedy = "--parallel ddp"
    else:
        remedy = "a torchvision --model"
        idle = of_ddp | {
            "--precision": variant.precision is not None,
            "--accumulation": (variant.accumulation or 1) > 1,
            "--parallel dp": variant.parallel == "dp",
            "--barrier": bool(variant.barrier) and kind == "none",
        }
    for flag, asked in idle.items():
        if asked:
            raise UserError(f"{flag} would change nothing in this step: it needs {remedy}.")
