"""A training step of a torchvision classifier, with no more host work than a plain script's."""

import functools
from dataclasses import replace
from typing import Any

import torch
import torchvision
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from ddp_bench.base.errors import UserError
from ddp_bench.base.records.case import Case, Precision
from ddp_bench.base.records.parsing import nearest
from ddp_bench.loader.inspection.factories import one_line
from ddp_bench.trials.steps.accumulation import Accumulation
from ddp_bench.trials.steps.device import Spans, meter_for
from ddp_bench.trials.steps.hooks import timed_hook
from ddp_bench.trials.steps.images import images_and_labels
from ddp_bench.trials.steps.real import RealStep, digest
from ddp_bench.trials.steps.step import DeviceUse
from ddp_bench.trials.steps.uint8_batches import normalized

_CLASSES = 1000
_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
# Timing all-reduces takes a Python hook on every bucket, so it needs one of these flags.
_COMMUNICATION = {
    "accumulation",
    "barrier",
    "comm_hook",
    "env",
    "find_unused_parameters",
    "parallel",
}


class ModelStep(RealStep):
    """Trains a torchvision classifier on each batch."""

    def __init__(self, case: Case, device: torch.device) -> None:
        variant = case.variant
        on_gpu = device.type == "cuda"
        self.lockstep = variant.parallel != "dp"
        devices = [device]
        if on_gpu and not self.lockstep:
            devices = [torch.device("cuda", index) for index in range(case.world_size)]
        super().__init__(device, meter_for(*devices), bool(variant.barrier))

        precision = variant.precision or _default_precision(device)
        self._name = str(case.step.name)
        self._layout = torch.channels_last if on_gpu else torch.contiguous_format
        self._dtype = _DTYPES.get(precision)
        self._unwrapped = _classifier(self._name)
        self._unwrapped.to(device, memory_format=self._layout)  # type: ignore[call-overload]
        self._all_reduces: Spans | None = None

        self.model: nn.Module = self._unwrapped
        if self.lockstep:
            self.model = DistributedDataParallel(
                self._unwrapped,
                device_ids=[device] if on_gpu else None,
                find_unused_parameters=bool(variant.find_unused_parameters),
            )
            if variant.asked().keys() & _COMMUNICATION:
                self._all_reduces = Spans(self._meter.clock)
                hook = timed_hook(variant.comm_hook or "none", self._all_reduces)
                self.model.register_comm_hook(None, hook)
        elif on_gpu:
            self.model = nn.DataParallel(_Autocast(self._unwrapped, self._dtype), devices)

        self._accumulation = Accumulation(self.model, variant.accumulation)
        # A low rate, since a model that diverges on random labels is timed on NaNs.
        self._optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3, momentum=0.9)
        self._scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")

    def begin(self) -> None:
        super().begin()
        if self._all_reduces:
            self._all_reduces.take()  # discards the spans from before this run

    def train(self, batch: Any) -> None:
        images, labels = self._on_device(*images_and_labels(batch))
        with self._accumulation.batch() as update:
            # Some models, such as Inception, have several heads, and each needs a gradient.
            losses = [cross_entropy(head.float(), labels) for head in self._forward(images)]
            loss = functools.reduce(torch.add, losses)
            steps = self._accumulation.steps
            self._scaler.scale(loss / steps if steps > 1 else loss).backward()
        if update:
            self._scaler.step(self._optimizer)
            self._scaler.update()
            self._optimizer.zero_grad()

    def end(self) -> DeviceUse:
        all_reduce_s = sum(self._all_reduces.take()) if self._all_reduces else None
        return replace(super().end(), all_reduce_s=all_reduce_s)

    def checksum(self) -> str:
        return digest(self.model.parameters())

    def _on_device(
        self, images: torch.Tensor, labels: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Moves a batch to the device, in the type, channels and layout that the model takes."""
        # Copy first and convert after: converting on the host would unpin the batch.
        images = normalized(images.to(self._device, non_blocking=True), self._device).float()
        if images.shape[1] == 1:
            images = images.expand(-1, 3, -1, -1)
        images = images.contiguous(memory_format=self._layout)
        if labels is None:  # the step costs the same whatever they are
            return images, torch.zeros(len(images), dtype=torch.long, device=self._device)
        return images, labels.to(self._device, non_blocking=True).long() % _CLASSES

    def _forward(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The logits of each head: GoogLeNet and Inception train more than one."""
        try:
            with _autocast(images, self._dtype):
                output = self.model(images)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, AssertionError):
            self._refuse_if_unfit(images)  # if it fits, another rank or the device failed
            raise
        return output if isinstance(output, tuple) else (output,)

    def _refuse_if_unfit(self, images: torch.Tensor) -> None:
        """Raises a UserError if the model cannot take images of this shape at all."""
        self.drain()  # raises if it is the device that failed
        try:
            with torch.no_grad(), _autocast(images, self._dtype):
                self._unwrapped(images[:2])
        except (RuntimeError, ValueError, AssertionError) as error:
            shape = "×".join(map(str, images.shape))
            raise UserError(
                f"{self._name} cannot train on a {shape} batch ({one_line(error)}): "
                "change the image or batch size, or the --model."
            ) from error


class _Autocast(nn.Module):
    """Runs a network under autocast.

    DataParallel needs this, since its threads would fall back to fp16 unless `forward` itself
    casts.
    """

    def __init__(self, net: nn.Module, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.net = net
        self.dtype = dtype

    def forward(self, images: torch.Tensor) -> Any:
        with _autocast(images, self.dtype):
            return self.net(images)


def _autocast(images: torch.Tensor, dtype: torch.dtype | None) -> torch.autocast:
    return torch.autocast(images.device.type, dtype, enabled=dtype is not None)


def _classifier(name: str) -> nn.Module:
    known = torchvision.models.list_models(module=torchvision.models)
    name = name.lower()
    if name not in known:
        remedy = nearest(name, known, "name one such as resnet50, or none.")
        raise UserError(f"torchvision has no classifier {name!r}: {remedy}")
    # These two warn unless told how to initialize their weights.
    extra = {"init_weights": True} if name in ("googlenet", "inception_v3") else {}
    model: nn.Module = torchvision.models.get_model(name, num_classes=_CLASSES, **extra)
    return model


def _default_precision(device: torch.device) -> Precision:
    if device.type != "cuda":
        return "off"
    return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
