"""A case is a job whose loader is measured: everything about it but the loader's settings."""

from typing import Any, Literal

from pydantic import model_serializer

from ddp_bench.base.records.base import Record

Precision = Literal["off", "fp16", "bf16"]
SamplerName = Literal["distributed", "weighted", "blocks", "buckets", "exact"]
PipelineName = Literal["pillow", "uint8", "tensor", "resized", "spdl"]
PageCache = Literal["warm", "cold"]

# ResNet-50 with mixed precision on one GPU; docs/sweep.md gives the sources.
EMULATED_SAMPLES_PER_S = {"v100": 1200.0, "a100": 2470.0, "h100": 2790.0}


class Variant(Record):
    """The choices that change the training itself, such as precision.

    A field is None where its flag was not given.
    """

    precision: Precision | None = None
    accumulation: int | None = None
    comm_hook: str | None = None  # none, fp16, bf16 or file.py:hook
    find_unused_parameters: bool | None = None
    barrier: bool | None = None
    batch_size: int | None = None
    parallel: Literal["ddp", "dp"] | None = None
    sampler: SamplerName | None = None
    pipeline: PipelineName | None = None
    env: str | None = None  # "NAME=value NAME=value"; empty for the environment as it is

    @model_serializer
    def asked(self) -> dict[str, Any]:
        """The choices that were given. Only these are stored."""
        return {name: value for name, value in self if value is not None}

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.asked().items())


class StepSpec(Record):
    """Describes the training step that consumes the batches."""

    kind: Literal["none", "emulated", "model", "user"] = "none"
    name: str | None = None  # the emulated card, the torchvision model or the step's factory
    seconds: float | None = None  # an emulated step's length, where no card is named
    cpu_seconds: float | None = None  # the part of an emulated step that the host spends working

    def emulated_s(self, batch_size: float) -> float:
        """How long an emulated step takes on a batch of this size."""
        if self.seconds is not None:
            return self.seconds
        return batch_size / EMULATED_SAMPLES_PER_S[str(self.name)]

    def __str__(self) -> str:
        if self.kind != "emulated":
            return self.name or "none"
        host = f" ({self.cpu_seconds * 1e3:.3g} ms of CPU)" if self.cpu_seconds else ""
        return f"emulated {self.name or f'{(self.seconds or 0) * 1e3:.3g} ms'}{host}"


class Case(Record):
    """A dataset, a GPU count, a batch size and a step, for which loader settings are compared."""

    dataset: str  # as the user named it
    world_size: int  # GPUs; under DataParallel one process drives them all
    batch_size: int  # per GPU; a factory's DataLoader keeps its own
    step: StepSpec = StepSpec()
    variant: Variant = Variant()
    page_cache: PageCache = "warm"
    fetch_batches: int = 1  # that the loop fetches together before it steps through them
