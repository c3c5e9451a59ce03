"""How a decoder is replaced by one that looks in the cache first."""

import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from ddp_bench.loader.decoded.store import Store


class _Serving:
    """The store that this process's hooks use now. While it is None, they only call the decoder."""

    store: Store | None = None


SERVING = _Serving()


class Hook(NamedTuple):
    """One attribute of a module or a class, with the library's function and ours."""

    owner: Any
    name: str
    stock: Any
    cached: Any

    def put_in(self) -> None:
        if vars(self.owner).get(self.name) is self.stock:  # the script may have replaced it since
            setattr(self.owner, self.name, self.cached)

    def take_out(self) -> None:
        if vars(self.owner).get(self.name) is self.cached:
            setattr(self.owner, self.name, self.stock)


def is_own_function(function: Any, module: types.ModuleType) -> bool:
    """Whether the function is the library's own, and not one that a script has put in its place.

    A script's function may depend on anything, so its results are never cached.
    """
    if type(function) is types.FunctionType:
        return function.__globals__ is vars(module)
    return type(function) is types.BuiltinFunctionType


def hooks_everywhere(
    module: types.ModuleType, name: str, with_cache: Callable[[Any], Any]
) -> list[Hook]:
    """Hooks for a module's function, also wherever it was imported as `from module import name`.

    `with_cache(stock)` returns the replacement.
    """
    stock = getattr(module, name)
    if not is_own_function(stock, module) or stock.__name__ != name:
        return []
    cached = with_cache(stock)
    modules = (each for each in list(sys.modules.values()) if type(each) is types.ModuleType)
    return [Hook(each, name, stock, cached) for each in modules if vars(each).get(name) is stock]


def are_plain(*arguments: Any) -> bool:
    """Whether the arguments' `repr` says all about them, so that it can be part of a key."""
    return all(type(each) in (type(None), bool, int, float, str) for each in arguments)
