"""Walks the objects that a dataset can reach: through attributes, slots, containers, closures,
and the globals that the user's own code names. It runs none of the user's code."""

import dis
import functools
import gc
import io
import itertools
import logging
import os
import site
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from ddp_bench.base.location import PACKAGE_FOLDER
from ddp_bench.base.suppression import suppress

Named = tuple[str, Any]

SMALL = 64  # a longer container is data, not structure
CACHED_FUNCTION = type(functools.lru_cache(len))
_ITEMS_OF_DATA, _DEPTH, _MOST_OBJECTS = 4, 14, 6000
_LIBRARIES = (
    *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")},
    *site.getsitepackages(),
    site.getusersitepackages(),
    f"{PACKAGE_FOLDER}{os.sep}",  # this package, however it is installed
    "<frozen",
)
_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_OPAQUE = (np.ndarray, torch.Tensor, io.IOBase, types.ModuleType, types.CodeType)
_OPAQUE += (logging.Logger, logging.LoggerAdapter, logging.Handler)  # type: ignore[assignment]


def reachable(roots: Iterable[Named]) -> Iterator[Named]:
    """The roots and what they refer to, nearest first, each once and with its dotted name."""
    queue = deque((name, root, 0) for name, root in roots)
    seen = {id(root): root for _, root, _ in queue}  # keeps each alive, so that ids stay unique
    while queue:
        path, owner, depth = queue.popleft()
        yield path, owner
        if depth < _DEPTH and len(seen) < _MOST_OBJECTS:
            for name, part in references(owner):
                if type(part) not in _SCALARS and id(part) not in seen:
                    seen[id(part)] = part
                    queue.append((path + name if name[:1] in ".[" else name, part, depth + 1))


def references(thing: Any) -> Iterator[Named]:
    """What it refers to directly. A name is ".attribute", "[]", "", or that of a global."""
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
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            with suppress(AttributeError):  # not yet set
                if isinstance(slot, types.MemberDescriptorType):
                    found[name] = slot.__get__(thing)
    return found


def is_users(code: types.CodeType) -> bool:
    """Whether the code is outside the standard library and the installed packages."""
    return not code.co_filename.startswith(_LIBRARIES)


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code, and that of the functions and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def _of_function(function: types.FunctionType) -> Iterator[Named]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet filled
            yield name, cell.cell_contents
    if not is_users(code):
        return
    yield from (("", code), ("", function.__defaults__), ("", function.__kwdefaults__))
    if code.co_name == "__init__":  # it has run, and what it kept is in attributes
        return
    names, global_names = _names(code)
    for name in global_names:
        if name in function.__globals__:
            yield name, function.__globals__[name]
        yield from _of_module(function.__globals__.get(name, sys.modules.get(name)), names, 3)


@functools.lru_cache(4096)
def _names(code: types.CodeType) -> tuple[list[str], list[str]]:
    """All the names that the code uses, and those of them that are globals or imports."""
    steps = [step for inner in nested_code(code) for step in dis.get_instructions(inner)]
    names = (name for inner in nested_code(code) for name in inner.co_names)
    loads = ("LOAD_GLOBAL", "LOAD_NAME", "IMPORT_NAME")
    return [*dict.fromkeys(names)], [*dict.fromkeys(s.argval for s in steps if s.opname in loads)]


def _of_module(module: Any, names: list[str], depth: int) -> Iterator[Named]:
    """The members of one of the user's modules that a function may reach as `module.name`."""
    if depth and issubclass(type(module), types.ModuleType):
        members = object.__getattribute__(module, "__dict__")
        file = members.get("__file__") or next(iter(members.get("__path__", ())), "<frozen")
        for name in () if file.startswith(_LIBRARIES) else names:
            if name in members:
                yield f"{module.__name__}.{name}", members[name]
                yield from _of_module(members[name], names, depth - 1)


@functools.lru_cache(4096)
def is_users_class(kind: type) -> bool:
    if file := getattr(sys.modules.get(kind.__module__), "__file__", None):
        return not file.startswith(_LIBRARIES)
    # It is built in, or from a notebook.
    return any(is_users(m.__code__) for m in vars(kind).values() if type(m) is types.FunctionType)


def _of_class(kind: type) -> Iterator[Named]:
    for base in kind.__mro__:
        if is_users_class(base):
            for name, member in list(vars(base).items()):
                if isinstance(member, property | staticmethod | classmethod):
                    member = member.fget if isinstance(member, property) else member.__func__
                if name == "__annotate_func__":  # Python 3.14's own, which holds the class's caches
                    continue
                if callable(member) or not name.startswith(("__", "_abc_")):
                    yield f"{base.__name__}.{name}", member
