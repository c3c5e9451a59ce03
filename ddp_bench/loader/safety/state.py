"""Notes what a dataset holds, so that a later change to it can be seen."""

import ctypes
import inspect
import itertools
import random
import types
from collections.abc import Callable, Iterable
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from ddp_bench.base import _compat
from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.loader.inspection import references as refs
from ddp_bench.loader.inspection.references import SMALL, Named

Reader = Callable[[], Iterable[Any]]  # it returns some of an object's present values

_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, np.generic, PurePath)
_CODE = (type, types.FunctionType)
_MOST_OBJECTS = 6000
_FIRST_BYTES = 512  # only so much of a long array is compared
_FIRST_ITEMS = 4  # and only so many items of a long container
# Other libraries keep caches in looks_at_private attributes, and fill them as they are read.
_PRIVATE_STATE_IN = ("torch", "torchvision", "multiprocessing", "datasets")


class DatasetState:
    """A dataset and a collate function as they are now.

    It covers their attributes, containers and closures, and the globals that the user's code names.
    Scalars are compared by value, and all else by identity. Of a container with over 64 entries it
    looks at the length and the first four, and of an array at the first 512 bytes.
    """

    def __init__(self, dataset: Any, collate_fn: Any) -> None:
        self.objects: list[Named] = [("dataset", dataset), ("collate_fn", collate_fn)]
        self._readings: list[tuple[str, Reader, list[Any]]] = []
        seen = {id(dataset), id(collate_fn)}
        for path, owner in self.objects:  # the list grows as the walk goes on
            parts, readers = _look_into(owner)
            self._readings += [(path, read, list(read())) for read in readers]
            for name, part in parts:
                is_new = not issubclass(type(part), _SCALARS) and id(part) not in seen
                if is_new and len(seen) < _MOST_OBJECTS:
                    seen.add(id(part))
                    extends_path = not name or name.startswith((".", "["))
                    self.objects.append((path + name if extends_path else name, part))

    def first_change(self) -> str | None:
        """The path of the first object whose contents have changed, or None if none has."""
        return next((path for path, read, old in self._readings if _differs(old, read)), None)


def _differs(old_values: list[Any], read: Reader) -> bool:
    with suppress_in_script(Exception):  # the length differs, or another thread is changing it
        return not all(_is_same(old, new) for old, new in zip(old_values, read(), strict=True))
    return True


def _is_same(old: Any, new: Any) -> bool:
    is_scalar = type(old) is type(new) and issubclass(type(old), _SCALARS)
    return old is new or bool(is_scalar and old == new)


def _look_into(thing: Any) -> tuple[list[Named], list[Reader]]:
    """Returns the objects that `thing` refers to, and the readers of its present values."""
    kind = type(thing)
    if issubclass(kind, random.Random):  # `own_generators` finds these
        return [], []
    if kind is types.MethodType and not isinstance(thing.__self__, type):
        names, functions = _used_by(thing)
        return _attributes(thing.__self__, names.__contains__, [("", each) for each in functions])
    parts = list(refs.references(thing))
    if issubclass(kind, _CODE):
        if not parts:
            return [], []
        return parts, [lambda: (part for _, part in refs.references(thing))]
    read = _contents_reader(thing)
    readers = [read] if read else []
    if not parts or kind in (list, tuple, dict):
        return parts, readers
    library = str(kind.__module__).partition(".")[0]
    looks_at_private = library in _PRIVATE_STATE_IN or any(map(refs.is_users_class, kind.__mro__))
    if library == "pandas":
        return [], readers
    attributes = refs.attributes(thing)
    others = [(name, part) for name, part in parts if name[1:] not in attributes]
    parts, more = _attributes(thing, lambda name: looks_at_private or name[:1] != "_", others)
    return parts, readers + more


def _attributes(
    owner: Any, wanted: Callable[[str], bool], others: list[Named]
) -> tuple[list[Named], list[Reader]]:
    """Like `_look_into`, for an object's `wanted` attributes. `others` are added to its parts."""

    def read() -> list[Any]:
        found = refs.attributes(owner) if has_slots or own is None else own
        return [value for name, value in found.items() if wanted(name)]

    found = refs.attributes(owner)
    own = object.__getattribute__(owner, "__dict__") if type(owner).__dictoffset__ else None
    has_slots = any(vars(base).get("__slots__") for base in type(owner).__mro__)
    parts = [(f".{name}", part) for name, part in found.items() if wanted(name)]
    return parts + others, [read] if has_slots or own is not None else []


def _used_by(method: types.MethodType) -> tuple[set[str], list[Any]]:
    """The attributes that a method names, and the methods that it calls.

    Only those are looked at, because its object may hold the whole job, as a LightningDataModule
    does that also collates.
    """
    functions = [method.__func__]
    names = set[str]()
    for function in functions:
        codes = refs.nested_code(function.__code__) if hasattr(function, "__code__") else ()
        for name in sorted({name for code in codes for name in code.co_names} - names):
            names.add(name)
            member = inspect.getattr_static(type(method.__self__), name, None)
            member = member.fget if isinstance(member, property) else member
            if member is not None:
                functions.append(member)
    return names, functions


def _contents_reader(thing: Any) -> Reader | None:
    """The function that reads an array, a container or the size of an `lru_cache`."""
    kind = type(thing)
    if kind is refs.CACHED_FUNCTION:
        return lambda: (thing.cache_info().currsize,)
    if issubclass(kind, torch.Tensor):
        return lambda: (_tensor_start(thing), _compat.tensor_version(thing))
    if issubclass(kind, np.ndarray) and not thing.dtype.hasobject:
        count = max(1, _FIRST_BYTES // max(1, thing.itemsize))
        return lambda: (np.asarray(thing).flat[:count].tobytes(), thing.size)
    if issubclass(kind, bytearray) or _compat.is_ctypes_data(thing):
        return lambda: (memoryview(thing).cast("B")[:_FIRST_BYTES].tobytes(),)
    if (items := refs.entries(thing)) is None:
        return None
    if len(items) > SMALL:
        return lambda: (len(items), *itertools.islice(items, _FIRST_ITEMS))
    keys = dict.keys(thing) if issubclass(kind, dict) else ()
    return lambda: (len(items), *items, *keys)


def _tensor_start(tensor: torch.Tensor) -> bytes:
    """The tensor's first bytes, read without an operation that torch could record."""
    plain = tensor.is_cpu and tensor.layout is torch.strided and tensor.is_contiguous()
    return ctypes.string_at(tensor.data_ptr(), min(tensor.nbytes, _FIRST_BYTES)) if plain else b""
