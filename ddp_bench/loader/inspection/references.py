"""Walks the objects that a dataset can reach, without running any of the user's code.

The walk follows attributes, slots, containers, closures, and the globals that the user's own
functions name. The safety checks and the audit search what it finds for random generators, open
files and state that changes.
"""

import dis
import functools
import gc
import io
import itertools
import logging
import os
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from ddp_bench.base.suppression import suppress
from ddp_bench.loader.hooks.user_code import is_users as is_users
from ddp_bench.loader.hooks.user_code import is_users_class as is_users_class
from ddp_bench.loader.hooks.user_code import is_users_file

# An object with the path by which it was reached, such as ("dataset.transform", Compose(...)).
Named = tuple[str, Any]

SMALL = 64  # a longer container holds data, not structure
CACHED_FUNCTION = type(functools.lru_cache(len))

_ITEMS_OF_DATA = 4  # the items of a long container are alike, so its first few stand for all
_MAX_DEPTH = 14  # enough for transforms nested in datasets nested in datasets
_MAX_OBJECTS = 6000  # bounds the time of a walk
_MAX_MODULE_DEPTH = 3  # as in `package.module.submodule.name`
_SCALARS = (type(None), bool, int, float, complex, str, bytes)
# The walk does not look inside these.
_OPAQUE: tuple[type, ...] = (
    np.ndarray,
    torch.Tensor,
    io.IOBase,
    types.ModuleType,
    types.CodeType,
    logging.Logger,
    logging.LoggerAdapter,
    logging.Handler,
)


def reachable(roots: Iterable[Named]) -> Iterator[Named]:
    """The roots and all that they refer to, nearest first, each once and with its dotted path."""
    queue = deque((name, root, 0) for name, root in roots)
    seen = {id(root): root for _, root, _ in queue}  # keeps each alive, so that ids stay unique
    while queue:
        path, owner, depth = queue.popleft()
        yield path, owner
        if depth >= _MAX_DEPTH or len(seen) >= _MAX_OBJECTS:
            continue
        for name, part in references(owner):
            if type(part) not in _SCALARS and id(part) not in seen:
                seen[id(part)] = part
                extends_path = not name or name.startswith((".", "["))
                queue.append((path + name if extends_path else name, part, depth + 1))


def references(thing: Any) -> Iterator[Named]:
    """The objects that `thing` refers to directly.

    Each is named ".attribute", "[]" for a container's item, a global's own name, or "" where the
    user would not think of it as a separate object, as with a bound method's function.
    """
    kind = type(thing)
    if issubclass(kind, _OPAQUE):
        return
    if kind is types.FunctionType:
        yield from _of_function(thing)
    elif kind is types.MethodType:
        yield from (("", thing.__self__), ("", thing.__func__))
    elif kind is types.BuiltinFunctionType:
        yield "", thing.__self__
    elif kind is functools.partial:
        yield from (("", thing.func), (".args", thing.args), (".keywords", thing.keywords))
    elif issubclass(kind, type):
        yield from _of_class(thing)
    else:
        if (items := entries(thing)) is not None:
            most = SMALL if len(items) <= SMALL else _ITEMS_OF_DATA
            yield from [("[]", item) for item in itertools.islice(items, most)]
        yield from ((f".{name}", value) for name, value in attributes(thing).items())
        if str(kind.__module__).startswith("pandas."):  # its compiled classes hide their arrays
            yield from (("", part) for part in gc.get_referents(thing))
        yield "", kind


def entries(thing: Any) -> Any:
    """The values of a built-in container, or None for anything else."""
    if issubclass(type(thing), dict):
        return dict.values(thing)
    return thing if issubclass(type(thing), list | tuple | set | frozenset | deque) else None


def attributes(thing: Any) -> dict[str, Any]:
    """An instance's own attributes, slots included."""
    found: dict[str, Any] = {}
    with suppress(AttributeError, TypeError):
        found.update(object.__getattribute__(thing, "__dict__"))
    for base in type(thing).__mro__:
        if "__slots__" not in vars(base):
            continue
        for name, slot in vars(base).items():
            if isinstance(slot, types.MemberDescriptorType):
                with suppress(AttributeError):  # the slot is not yet set
                    found[name] = slot.__get__(thing)
    return found


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """A code object, and those of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def _of_function(function: types.FunctionType) -> Iterator[Named]:
    """A function's closure and, if the function is the user's, its defaults and its globals."""
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is not yet filled
            yield name, cell.cell_contents
    if not is_users(code):
        return
    yield from (("", code), ("", function.__defaults__), ("", function.__kwdefaults__))
    if code.co_name == "__init__":  # it has already run, and what it kept is in attributes
        return
    names, global_names = _names_used(code)
    for name in global_names:
        if name in function.__globals__:
            yield name, function.__globals__[name]
        module = function.__globals__.get(name, sys.modules.get(name))
        yield from _of_module(module, names, _MAX_MODULE_DEPTH)


@functools.lru_cache(4096)
def _names_used(code: types.CodeType) -> tuple[list[str], list[str]]:
    """All the names that the code uses, and those of them that are globals or imports."""
    names = [name for inner in nested_code(code) for name in inner.co_names]
    global_names = [
        instruction.argval
        for inner in nested_code(code)
        for instruction in dis.get_instructions(inner)
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "IMPORT_NAME")
    ]
    return list(dict.fromkeys(names)), list(dict.fromkeys(global_names))


def _of_module(module: Any, names: list[str], depth: int) -> Iterator[Named]:
    """The members of one of the user's modules that a function may reach as `module.name`."""
    if not depth or not issubclass(type(module), types.ModuleType):
        return
    members = object.__getattribute__(module, "__dict__")
    file = members.get("__file__")
    if not file and (folder := next(iter(members.get("__path__", ())), None)):
        file = os.path.join(folder, "__init__.py")  # a namespace package has only its folder
    if not file or not is_users_file(file):
        return
    for name in names:
        if name in members:
            yield f"{module.__name__}.{name}", members[name]
            yield from _of_module(members[name], names, depth - 1)


def _of_class(kind: type) -> Iterator[Named]:
    """The methods and class attributes that the user's own classes among its bases define."""
    for base in filter(is_users_class, kind.__mro__):
        for name, member in list(vars(base).items()):
            if name == "__annotate_func__":  # Python 3.14's own, which holds the class's caches
                continue
            if isinstance(member, property):
                member = member.fget
            elif isinstance(member, staticmethod | classmethod):
                member = member.__func__
            if callable(member) or not name.startswith(("__", "_abc_")):
                yield f"{base.__name__}.{name}", member
