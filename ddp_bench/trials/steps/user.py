"""The training step that the user names with `--step file.py:factory`."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from ddp_bench.base.errors import UserError
from ddp_bench.base.records.case import Case
from ddp_bench.loader.inspection.factories import call_factory
from ddp_bench.trials.steps.device import meter_for
from ddp_bench.trials.steps.real import RealStep, digest
from ddp_bench.trials.steps.uint8_batches import normalized


class UserStep(RealStep):
    """Runs the step that the factory named by `--step` returns."""

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(device, meter_for(device), bool(case.variant.barrier))
        self._is_uint8 = case.variant.pipeline not in (None, "pillow")  # the step expects floats
        self._replicas: list[DistributedDataParallel] = []
        # The factory gives us only a function, so its models are noted as they are wrapped.
        with register_module_module_registration_hook(self._note):
            self._step = call_factory(str(case.step.name), device)
        if not callable(self._step):
            raise UserError(
                f"{case.step.name} returned {type(self._step).__name__}: "
                "it must return a function step(batch)."
            )
        self.lockstep = bool(self._replicas) or self._barrier

    def train(self, batch: Any) -> None:
        self._step(normalized(batch, self._device) if self._is_uint8 else batch)

    def checksum(self) -> str | None:
        """A digest of the parameters that DDP keeps equal on all ranks, or None if there are
        none."""
        shared = [
            parameter
            for model in self._replicas
            if dist.get_world_size(model.process_group) == dist.get_world_size()
            for name, parameter in model.module.named_parameters()
            if name not in model.parameters_to_ignore
        ]
        return digest(shared) if shared else None

    def _note(self, parent: nn.Module, name: str, child: nn.Module) -> None:
        if isinstance(parent, DistributedDataParallel) and name == "module":
            self._replicas.append(parent)
