"""Remembering training objects well enough to undo a step in place.

State dicts are not enough. They miss gradients, train/eval modes and unsaved buffers, and loading
one into an optimizer swaps its tensors and groups for new ones, stranding whatever held the old.
"""

import random
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ddp_bench.base.errors import UserError

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
KNOWN = (torch.Tensor, nn.Module, Optimizer, LRScheduler, torch.amp.GradScaler, *GENERATORS)


class Snapshot:
    """A copy of the training state, which can be put back after trials have run the step.

    It follows containers and KNOWN objects. Anything else is put back only as a reference.
    """

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        self._undo: list[Callable[[], Any]] = []
        self._seen: dict[int, Any] = {}  # holding them keeps their ids from being reused

    def add(self, thing: Any) -> None:
        """Remembers the state of a thing, and of all that it holds."""
        if id(thing) in self._seen or isinstance(thing, str | int | float | None):
            return
        self._seen[id(thing)] = thing
        for part in self._remember(thing):
            self.add(part)

    def put_back(self) -> None:
        # Last first, so that a gradient has its old shape before its parameter takes it back.
        for undo in reversed(self._undo):
            undo()

    def _remember(self, thing: Any) -> list[Any]:
        """Notes its own state, and returns the things that it holds."""
        if isinstance(thing, torch.Tensor):
            self._undo.append(_saved_tensor(thing))
            return [thing.grad] if thing.is_leaf else []
        if isinstance(thing, GENERATORS):
            self._undo.append(_saved_generator(thing))
            return []
        if isinstance(thing, nn.Module):
            return self._remember_module(thing)
        if isinstance(thing, KNOWN):  # an optimizer, a scheduler or a scaler
            return [vars(thing)]
        if isinstance(thing, dict):
            self._undo.append(partial(_refill_dict, thing, list(thing), list(thing.values())))
            return list(thing.values())
        if isinstance(thing, list | set | deque):
            self._undo.append(partial(_refill, thing, list(thing)))
            return list(thing)
        if type(thing) is np.ndarray and thing.flags.writeable:
            self._undo.append(partial(np.copyto, thing, thing.copy()))
        return list(thing) if isinstance(thing, tuple) else []

    def _remember_module(self, module: nn.Module) -> list[Any]:
        self.modules.append(module)
        # Asked for by name as well, because a scripted module keeps them outside its __dict__.
        parts: list[Any] = [*module.children(), *module.parameters(False), *module.buffers(False)]
        flags = ["training"]
        if isinstance(module, DistributedDataParallel):
            # Its other attributes mirror the C++ reducer, which cannot be wound back.
            flags += ["require_forward_param_sync", "require_backward_grad_sync"]
        else:
            parts.append(vars(module))
        for flag in flags:
            if hasattr(module, flag):
                self._undo.append(partial(setattr, module, flag, getattr(module, flag)))
        return parts


def _saved_tensor(tensor: torch.Tensor) -> Callable[[], None]:
    """Copies a tensor's values and flags, and returns a function that puts them back in place."""
    if nn.parameter.is_lazy(tensor):
        raise UserError("restore was given a lazy module with no weights yet: run it once first.")
    plain = type(tensor) in (torch.Tensor, nn.Parameter)
    if tensor.is_meta:
        return lambda: None
    dense = plain and tensor.layout == torch.strided
    if dense and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise UserError(
            "restore cannot copy a tensor whose storage was freed, as a sharded model's is: "
            "give step_time in place of step."
        )
    # An alias keeps hold of the memory, should the step resize the tensor or swap its .data.
    with torch.inference_mode(tensor.is_inference()):
        alias = tensor.data
    memory = alias.to_local() if hasattr(alias, "to_local") else alias  # a DTensor's own shard
    values = memory.to("cpu", copy=True)  # on the host: the GPU may have no room for a second copy
    requires_grad = tensor.requires_grad
    grad = tensor.grad if tensor.is_leaf else None

    def put_back() -> None:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            if not _same_bits(memory, values):  # what no step wrote to may be read-only
                memory.copy_(values)
            if plain:
                tensor.data = alias
            if tensor.is_leaf:
                tensor.requires_grad_(requires_grad)
                tensor.grad = grad

    return put_back


def _same_bits(now: torch.Tensor, before: torch.Tensor) -> bool:
    """Compares bytes and not values, so that a NaN equals itself."""
    if now.layout != torch.strided or now.is_quantized or type(now) is not torch.Tensor:
        return False
    flat = (each.cpu().resolve_conj().reshape(-1) for each in (now, before))
    packed = (each.clone(memory_format=torch.contiguous_format) for each in flat)
    return torch.equal(*(each.view(torch.uint8) for each in packed))


def _saved_generator(generator: Any) -> Callable[[], Any]:
    """Returns a function that puts a random generator back into its present state."""
    if isinstance(generator, random.SystemRandom):  # it has no state
        return lambda: None
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    return partial(generator.set_state, generator.get_state())


def _refill_dict(container: dict[Any, Any], keys: list[Any], values: list[Any]) -> None:
    if not _identical([*container, *container.values()], keys + values):
        container.clear()
        for key, value in zip(keys, values, strict=True):
            container[key] = value


def _refill(container: Any, items: list[Any]) -> None:
    if not _identical(list(container), items):
        container.clear()
        refill = container.update if isinstance(container, set) else container.extend
        refill(items)


def _identical(now: list[Any], before: list[Any]) -> bool:
    return list(map(id, now)) == list(map(id, before))
