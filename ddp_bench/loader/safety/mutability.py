"""Finds signs that a script changes its dataset between epochs. Persistent workers keep their old
copy, so they would miss the change. The script has not run yet, so this reads its bytecode."""

import dis
import inspect
import itertools
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch.utils.data import Dataset

from ddp_bench.loader.inspection.attributes import is_shared
from ddp_bench.loader.inspection.references import Named, attributes, is_users, nested_code

# The methods that a loader calls as it reads.
_READING = ("__getitem__", "__getitems__", "__iter__", "__next__", "__len__", "__call__", "forward")


def assignment(objects: Sequence[Named]) -> str | None:
    """Where the script assigns to an attribute or a global that the dataset reads."""
    # Which object has each attribute, and which names the dataset's own code reads.
    instances = [(path, part) for path, part in objects if _has_settings(part)]
    owners = {name: path for path, part in reversed(instances) for name in attributes(part)}
    functions = [part for _, part in objects if type(part) is types.FunctionType]
    own_code = {inner for function in functions for inner in nested_code(function.__code__)}
    read = {name for code in own_code if is_users(code) for name in code.co_names}
    for code in _script_code():
        if code not in own_code and code.co_name != "__init__":
            for name in _assigned(code, "STORE_ATTR"):
                if name in owners and name in read:
                    return f"the script assigns to {owners[name]}.{name}"
            for name in _assigned(code, "STORE_GLOBAL"):
                if name in read:
                    return f"{code.co_name}() assigns to {name}"
    return None


def mutating_method(objects: Sequence[Named]) -> str | None:
    """Names a method of the user's that can change what the dataset reads, if there is one."""
    for part in {type(part): part for _, part in objects if _has_settings(part)}.values():
        shared = {name for name, value in attributes(part).items() if is_shared(value)}
        for name, code in _outside_reading(type(part)):
            changes = any(_assigned(code, "STORE_ATTR")) or _returns_nothing(code)
            if is_users(code) and changes and shared.isdisjoint(code.co_names):
                return f"{type(part).__name__}.{name}"
    return None


def switch(objects: Sequence[Named]) -> str | None:
    """A weaker sign: a public flag on a dataset, or a library's method that changes one."""
    for path, part in objects:
        if _has_settings(part) and (path == "dataset" or issubclass(type(part), Dataset)):
            for name, value in attributes(part).items():
                if isinstance(value, bool) and not name.startswith("_"):
                    return f"{path}.{name}"
            for name, code in _outside_reading(type(part)):
                if any(_assigned(code, "STORE_ATTR")):
                    return f"{type(part).__name__}.{name}"
    return None


def _has_settings(part: Any) -> bool:
    """Whether it is an instance with attributes that a script could change."""
    return not issubclass(type(part), type | types.ModuleType) and bool(attributes(part))


def _outside_reading(kind: type) -> Iterator[tuple[str, types.CodeType]]:
    """Yields the name and code of each public method and setter that reading does not call."""
    members = {name: value for base in reversed(kind.__mro__) for name, value in vars(base).items()}
    setters = {f"{n} (a setter)": v.fset for n, v in members.items() if isinstance(v, property)}
    methods = {
        name: inspect.unwrap(function).__code__
        for name, function in {**members, **setters}.items()
        if type(function) is types.FunctionType and hasattr(inspect.unwrap(function), "__code__")
    }
    called = set()
    queue = list(_READING)
    while queue:
        if (name := queue.pop()) in methods and name not in called:
            called.add(name)
            queue += [used for code in nested_code(methods[name]) for used in code.co_names]
    for name, code in methods.items():
        if name not in called and not name.startswith("_"):
            yield name, code


def _assigned(code: types.CodeType, operation: str) -> Iterable[str]:
    """The names that the code assigns to with this bytecode operation."""
    if dis.opmap[operation] not in code.co_code[::2]:
        return ()
    return [step.argval for step in dis.get_instructions(code) if step.opname == operation]


def _returns_nothing(code: types.CodeType) -> bool:
    """Whether a function only ever returns None, and so must be called for its effect."""
    steps = list(dis.get_instructions(code))
    results = [
        step if step.opname == "RETURN_CONST" else before
        for before, step in itertools.pairwise(steps)
        if step.opname in ("RETURN_CONST", "RETURN_VALUE")
    ]
    nothing = all(step.opname.endswith("_CONST") and step.argval is None for step in results)
    return bool(results) and nothing and not code.co_flags & inspect.CO_GENERATOR


def _script_code() -> Iterator[types.CodeType]:
    """The user's code that has called us, and the functions and classes that it defines."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if is_users(frame.f_code):
            yield from nested_code(frame.f_code)
