"""Finding the user's `file.py:name` or `package.module:name`."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ddp_bench.base.errors import UserError
from ddp_bench.base.records.parsing import nearest


def check_reference(reference: str) -> tuple[str, str]:
    """Splits a reference into its module and name, and refuses a malformed one. It runs nothing."""
    module, _, name = reference.rpartition(":")
    if not module or not name.isidentifier():
        raise UserError(f"{reference!r} names no function: write file.py:name or module:name.")
    if module.endswith(".py"):
        if not Path(module).expanduser().is_file():
            raise UserError(f"There is no file {module}: check the path in {reference!r}.")
    elif not all(part.isidentifier() for part in module.split(".")):
        raise UserError(f"{module!r} is neither a .py file nor a module: check {reference!r}.")
    return module, name


def load_callable(reference: str) -> Callable[..., Any]:
    """Imports the function that a reference names."""
    source, name = check_reference(reference)
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        is_file = source.endswith(".py")
        module = _import_file(Path(source)) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise UserError(f"Importing {source} raised {one_line(error)}. Mend it first.") from error
    found: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(found):
        names = [key for key, value in vars(module).items() if callable(value)]
        remedy = nearest(name, names, otherwise="define it, or name another.")
        raise UserError(f"{source} has no function {name}: {remedy}")
    return found


def call_factory(reference: str, *arguments: Any) -> Any:
    """Calls the user's function, and turns its failure into an error that says how to mend it."""
    factory = load_callable(reference)
    try:
        return factory(*arguments)
    except (Exception, SystemExit) as error:
        called = "with the device" if arguments else "with no arguments"
        raise UserError(
            f"{reference} raised {one_line(error)}. It must work when called {called}."
        ) from error


def one_line(error: BaseException) -> str:
    """An error's type and message, on one short line."""
    return " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".:")[:400]


def _import_file(path: Path) -> ModuleType:
    """Imports it under its own name, so that its siblings and spawned workers can too."""
    path = path.expanduser().resolve()
    # Inside a package, its name begins with the package's.
    parts = [path.stem]
    root = path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        parts.insert(0, root.name)
        root = root.parent
    sys.path[:0] = [str(entry) for entry in {root, path.parent} if str(entry) not in sys.path]
    name = ".".join(parts)
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"  # another module has its name
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
