"""Putting back what a real training step changed: exactly, and in the objects that held it."""

import copy
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from ddp_bench.base.errors import UserError
from ddp_bench.loader.inspection.factories import one_line
from ddp_bench.trials.steps.snapshot import KNOWN, Snapshot


@contextmanager
def preserved(objects: Any) -> Iterator[None]:
    """On leaving, however that happens, each object is as it was. Takes one or a sequence.

    Raises UserError, before the body runs, for what it could not put back.
    """
    snapshot = Snapshot()
    loads = []
    for each in _listed(objects):
        if isinstance(each, KNOWN):
            snapshot.add(each)
        elif _has_state_dict(each):
            loads.append(_saved_state_dict(each))
        else:
            raise UserError(
                f"restore cannot put back a {type(each).__name__}: give it modules, optimizers, "
                "scalers, schedulers, tensors, generators or objects with a state_dict."
            )
    loads += [_saved_extra_state(each) for each in snapshot.modules if _has_extra_state(each)]
    with ExitStack() as stack:
        stack.callback(snapshot.put_back)
        for load in loads:
            stack.callback(load)
        yield


@contextmanager
def preserved_random_state() -> Iterator[None]:
    """Puts back the global generators of Python, NumPy and torch on leaving.

    It never starts CUDA.
    """
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            for generator in torch.cuda.default_generators:
                stack.callback(generator.set_state, generator.get_state())
        yield


def _listed(objects: Any) -> list[Any]:
    """Flattens what the user gave as `restore` into a list of objects."""
    if objects is None:
        return []
    if isinstance(objects, Mapping) and not _has_state_dict(objects):
        objects = list(objects.values())
    if isinstance(objects, list | tuple | set | Iterator) and not _has_state_dict(objects):
        return [each for part in objects for each in _listed(part)]
    return [objects]


def _has_state_dict(thing: Any) -> bool:
    methods = (getattr(thing, name, None) for name in ("state_dict", "load_state_dict"))
    return all(map(callable, methods))


def _has_extra_state(module: nn.Module) -> bool:
    names = ("get_extra_state", "set_extra_state")
    return all(getattr(type(module), name) is not getattr(nn.Module, name) for name in names)


def _saved_state_dict(thing: Any) -> Callable[[], Any]:
    return _saved(thing, thing.state_dict, thing.load_state_dict)


def _saved_extra_state(module: nn.Module) -> Callable[[], Any]:
    return _saved(module, module.get_extra_state, module.set_extra_state)


def _saved(thing: Any, get: Callable[[], Any], put: Callable[[Any], Any]) -> Callable[[], Any]:
    """Copies the state that `get` returns, and returns a function that puts it back."""
    try:
        return partial(put, copy.deepcopy(get()))
    except Exception as error:
        raise UserError(
            f"restore cannot copy the state of a {type(thing).__name__} ({one_line(error)}): "
            "leave it out, or give step_time in place of step."
        ) from error
