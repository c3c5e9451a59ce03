"""The arguments of `autotune`, checked, and their key in the tuning cache."""

import math
import os
import platform
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from numbers import Integral
from typing import Any

import torch
from torch.utils.data import DataLoader

from ddp_bench.base import _compat
from ddp_bench.base.errors import UserError
from ddp_bench.base.records import parsing
from ddp_bench.base.records.settings import TUNABLE, Settings, with_fixed
from ddp_bench.base.telemetry.machine import this_machine
from ddp_bench.loader.inspection import loaders, wrappers
from ddp_bench.loader.inspection.fingerprint import fingerprint

_NOT_IN_KEY = ("generator", _compat.LOADER_ITERATOR, "tuning_report")  # a loader's attributes


@dataclass(frozen=True)
class TuningRequest:
    """What one call of `autotune` asks for: the loader, the step, and the limits on the answer."""

    loader: loaders.Loader  # a copy, with the user's own settings and the fixed arguments
    has_settings: bool  # the caller gave a DataLoader
    fixed: dict[str, Any]
    step: Callable[[Any], Any] | None
    step_s: float | None
    restore: Any
    max_memory: int | None
    step_cpu_s: float | None = None
    fetch_batches: int = 1  # the batches that the loop fetches before it steps through them
    single_reader: wrappers.SingleReader | None = None  # rank 0 reads for all ranks
    fixed_settings: str | None = None  # why the loader ignores a change of settings

    @classmethod
    def of(
        cls,
        data: Any,
        *,
        step: Callable[[Any], Any] | None = None,
        step_time: float | str | None = None,
        step_cpu: float | str | None = None,
        restore: Any = (),
        max_memory: int | str | None = None,
        **arguments: Any,
    ) -> "TuningRequest":
        """Checks the arguments of `autotune`, and builds the request."""
        if step is not None and step_time is not None:
            raise UserError("step and step_time exclude each other: give only one.")
        if step is not None and not callable(step):
            raise UserError("step must be a function, step(batch): for a length, use step_time.")
        step_s = None if step_time is None else cls.seconds(step_time, "step_time")
        fixed = _fixed(arguments)
        others = {name: value for name, value in arguments.items() if name not in TUNABLE}
        inner = wrappers.unwrap(data)
        if others and isinstance(data, torch.utils.data.IterableDataset):
            inner = data  # a stream that is to be batched again, whatever it reads from
        loader = _loader(inner, others, fixed)
        limit = None if max_memory is None else parsing.parse_bytes(max_memory, "max_memory")
        request = cls(
            loader=loader,
            has_settings=isinstance(inner, DataLoader),
            fixed={},
            step=step,
            step_s=step_s,
            restore=restore,
            max_memory=limit,
            step_cpu_s=None if step_cpu is None else _step_cpu_s(step_cpu, step_s),
            single_reader=wrappers.single_reader(data),
            fixed_settings=wrappers.why_fixed(loader),
        )
        return request.holding(fixed)

    def holding(self, fixed: Mapping[str, Any]) -> "TuningRequest":
        """Returns the request with these tunable arguments held fixed."""
        settings = loaders.settings_of(self.loader)
        loader = loaders.with_settings(self.loader, with_fixed(settings, fixed))
        return replace(self, loader=loader, fixed=dict(fixed))

    @staticmethod
    def seconds(value: float | str, name: str) -> float:
        if not 0 < (seconds := parsing.parse_seconds(value, name)) < math.inf:
            raise UserError(f"{name} is {value!r}: give a number of seconds above 0.")
        return seconds

    def key(self, sharing: int = 1) -> str:
        """This rank's part of the cache key. `sharing` is the ranks on its node that tune apart."""
        loader = self.loader
        parts = {
            name: value for name, value in vars(loader).items() if "IterableDataset" not in name
        }
        versions = [
            getattr(sys.modules.get(name), "__version__", "") for name in ("torch", "numpy")
        ]
        versions += [
            platform.python_version(),
            *map(_version, ("ddp-bench", "torchvision", "pillow")),
        ]
        return fingerprint(
            (this_machine().id, versions, os.environ.get("OMP_NUM_THREADS")),
            (sorted(self.fixed.items()), self.max_memory, self.has_settings),
            (sharing, self.fetch_batches, self.single_reader),
            (type(loader), loaders.batches_in(loader), loaders.start_method(loader)),
            [seconds and f"{seconds:.2g}" for seconds in (self.step_s, self.step_cpu_s)],
            self.step and _shapes(self.restore),
            getattr(self.step, "__code__", None),
            fingerprint(self.step, levels=2),  # deeper objects change as the model trains
            *(parts[name] for name in sorted(parts) if name not in _NOT_IN_KEY),
        )

    @staticmethod
    def joint_key(keys: Sequence[str | None]) -> str | None:
        """Combines the ranks' keys. None if any rank has none."""
        return None if None in keys else fingerprint(*keys)


def _step_cpu_s(step_cpu: float | str, step_s: float | None) -> float:
    if step_s is None:
        raise UserError("step_cpu is the host's share of step_time: give step_time too.")
    if not 0 <= (seconds := parsing.parse_seconds(step_cpu, "step_cpu")) <= step_s:
        raise UserError(f"step_cpu is {step_cpu!r}: give from 0 to step_time, {step_s:g} seconds.")
    return seconds


def _fixed(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The tunable arguments that the caller gave, checked."""
    fixed = {name: arguments[name] for name in TUNABLE if arguments.get(name) is not None}
    for name, least in (("num_workers", 0), ("prefetch_factor", 1)):
        if name in fixed and not (isinstance(fixed[name], Integral) and fixed[name] >= least):
            raise UserError(
                f"{name} is {fixed[name]!r}: give a whole number from {least}, or omit it."
            )
    kinds: dict[str, Any] = {"num_workers": int, "prefetch_factor": int}
    return {name: kinds.get(name, bool)(value) for name, value in fixed.items()}


def _loader(data: Any, arguments: Mapping[str, Any], fixed: Mapping[str, Any]) -> loaders.Loader:
    """Copies the caller's DataLoader, or builds one around the caller's dataset."""
    if isinstance(data, DataLoader):
        if arguments:
            raise UserError(
                f"A DataLoader keeps its own {next(iter(arguments))}: set it there, or pass "
                "the Dataset."
            )
        loader = loaders.altered(data)
    elif isinstance(data, str | os.PathLike) or not (
        hasattr(data, "__getitem__") or isinstance(data, torch.utils.data.IterableDataset)
    ):
        raise UserError(f"autotune takes a Dataset or a DataLoader, not {type(data).__name__}.")
    else:
        try:  # with a worker, as some arguments demand
            loader = DataLoader(data, num_workers=1, **arguments)
        except (TypeError, ValueError) as error:
            raise UserError(f"DataLoader refuses these arguments: {error}") from error
    needs = [name for name in ("timeout", "multiprocessing_context") if getattr(loader, name)]
    if not isinstance(data, DataLoader):
        loader = loaders.with_settings(loader, Settings.of(1 if needs else 0))
    needs += [name for name in ("prefetch_factor", "persistent_workers") if fixed.get(name)]
    if needs and fixed.get("num_workers") == 0:
        raise UserError(f"{needs[0]} needs workers: drop it, or drop num_workers=0.")
    return loader


def _shapes(restore: Any) -> list[str]:
    """A fingerprint of each model's shapes. An optimizer's state grows, so it is left out."""
    things = restore if isinstance(restore, list | tuple) else [restore]
    models = [thing for thing in things if isinstance(thing, torch.nn.Module)]
    return [fingerprint(*(f"{p.shape}{p.dtype}" for p in model.parameters())) for model in models]


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""
