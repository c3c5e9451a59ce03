"""A key for a pipeline that is the same from run to run, and changes with what could change its
speed: classes, code and arguments. It reads no sample."""

import hashlib
import itertools
import os
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ddp_bench.loader.inspection.references import SMALL, entries, references

# Values of these types count by their repr.
_PLAIN: tuple[type, ...] = (type(None), bool, int, float, complex, str, bytes, range, os.PathLike)
_PLAIN += (torch.dtype, torch.device, np.generic)
# Their objects hold ids, addresses and counters that differ in every run.
_RUNTIME_MODULES = ("threading", "multiprocessing", "concurrent", "asyncio", "queue", "random")
_DEPTH = 12  # how far references are followed
_PARTS = 20_000  # the most parts that go into a fingerprint


def fingerprint(*things: Any, levels: int = _DEPTH) -> str:
    """A hash of the things and what they refer to, down to `levels` references away."""
    digest = hashlib.sha256()
    for thing in things:
        for part in itertools.islice(_parts(thing, {}, levels), _PARTS):
            digest.update(part.encode(errors="replace") + b"\0")
    return digest.hexdigest()


def _parts(thing: Any, seen: dict[int, Any], levels: int) -> Iterator[str]:
    """Yields the pieces of text that describe a thing. `seen` ends any circle of references."""
    kind = type(thing)
    if issubclass(kind, _PLAIN):
        yield repr(thing[:500] if isinstance(thing, str | bytes) else thing)
        return
    yield kind.__qualname__
    if id(thing) in seen or not levels or str(kind.__module__).split(".")[0] in _RUNTIME_MODULES:
        return
    seen[id(thing)] = thing  # kept alive, so that no later object gets its id
    for inner in _contents(thing):
        yield from _parts(inner, seen, levels - 1)
    if issubclass(kind, set | frozenset):  # its order differs between runs
        return
    for name, value in references(thing):
        if not _differs_between_runs(thing, name, value):
            yield name
            yield from _parts(value, seen, levels - 1)


def _contents(thing: Any) -> Iterator[Any]:
    """What describes a thing besides the objects that it refers to: its code, name or size."""
    kind = type(thing)
    if issubclass(kind, torch.Tensor | np.ndarray):
        yield from _of_array(thing)
    elif kind is types.CodeType:
        yield from (hashlib.sha256(thing.co_code).hexdigest(), *thing.co_names, *thing.co_consts)
    elif issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType):
        yield thing.__qualname__
    elif issubclass(kind, types.ModuleType):
        yield thing.__name__
    elif (items := entries(thing)) is not None:
        yield len(items)
        if len(items) <= SMALL and issubclass(kind, dict):
            yield from dict.keys(thing)
        elif len(items) <= SMALL and issubclass(kind, set | frozenset):
            yield from sorted(repr(item) for item in thing if isinstance(item, _PLAIN))


def _of_array(array: Any) -> Iterator[str]:
    """An array's shape, and its values if it is small. A small one is a setting, not data."""
    yield f"{tuple(array.shape)} {array.dtype}"
    if isinstance(array, np.ndarray):
        if array.size <= SMALL and not array.dtype.hasobject:
            yield repr(array.tolist())
    elif array.numel() <= SMALL and array.is_cpu and not (array.requires_grad or array.is_sparse):
        yield repr(array.tolist())


def _differs_between_runs(owner: Any, name: str, value: Any) -> bool:
    """Whether an attribute must be left out because it changes from run to run.

    Those are seeds, process ids, a sampler's epoch, and the hash that `datasets` may draw at
    random.
    """
    name = name.strip("._")
    if type(value) is int:
        sampler = issubclass(type(owner), torch.utils.data.Sampler)
        return name == "seed" or value == os.getpid() or (sampler and name == "epoch")
    return name == "fingerprint" and isinstance(value, str)
