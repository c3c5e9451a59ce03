"""Makes a process import the user's project from one copy of it, however it was installed.

A command's processes run this file's source as they start, so it uses the standard library only.
"""

import importlib
import os
import sys
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType

_HARNESS = ("ddp_bench", "__main__", "__mp_main__")  # these modules are the same in both versions


@dataclass(frozen=True)
class SourceTree:
    """One version's files: `folder` replaces `repository`. For the new version they are equal."""

    repository: Path
    folder: Path
    harness: Path  # the folder that ddp_bench is imported from

    def holds(self, path: str | Path) -> bool:
        """Whether a path is the project's own, and not in a virtual environment inside it."""
        path = Path(path).resolve()
        if not path.is_relative_to(self.repository) or path.is_relative_to(self._excluded):
            return False
        prefixes = {Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix)}
        inner = (prefix for prefix in prefixes if self.repository in prefix.parents)
        installed = "site-packages" in path.relative_to(self.repository).parts
        return not installed and not any(path.is_relative_to(prefix) for prefix in inner)

    @property
    def _excluded(self) -> Path:
        """The base's copy, which lies inside the repository if TMPDIR does."""
        return self.repository / ".git" if self.folder == self.repository else self.folder

    def moved(self, path: str | Path) -> Path:
        """This version's copy of a path in the repository. Any other path is unchanged."""
        if not self.holds(path):
            return Path(path)
        return self.folder / Path(path).resolve().relative_to(self.repository)

    def start_script(self) -> str:
        """Python source that calls `enter`, for a process that has not imported ddp_bench."""
        paths = ", ".join(f"Path({str(path)!r})" for path in astuple(self))
        return f"{Path(__file__).read_text()}\nSourceTree({paths}).enter()\n"

    def enter(self) -> None:
        """Points this process at the version. Call it before any of the user's code runs."""
        sys.dont_write_bytecode = True
        os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
        here = self.moved(Path.cwd())
        # First, so that a copy installed without -e does not serve both versions.
        roots = [here, here / "src", self.folder, self.folder / "src"]
        first = [root for root in roots if root.is_dir() and not (root / "__init__.py").exists()]
        sys.path[:] = map(str, dict.fromkeys([*first, *map(self.moved, sys.path)]))
        # For the base, forget what was imported from the working tree, and redirect later imports.
        if self.folder != self.repository:
            for name, module in list(sys.modules.items()):
                file = getattr(module, "__dict__", {}).get("__file__")
                ours = name.partition(".")[0] in _HARNESS
                if isinstance(file, str) and os.path.isabs(file) and not ours and self.holds(file):
                    del sys.modules[name]
            sys.meta_path.insert(0, _Redirect(self))
        here.mkdir(parents=True, exist_ok=True)
        os.chdir(here)
        importlib.invalidate_caches()


class _Redirect:
    """An import finder for modules that would still come from the working tree: through an
    editable install's import hook, or an absolute path that the code put on sys.path."""

    def __init__(self, tree: SourceTree) -> None:
        self._tree = tree

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Asks the other finders, and moves what they find in the working tree to this version."""
        if name == "ddp_bench":  # the project may hold a copy of it
            return PathFinder.find_spec(name, [str(self._tree.harness)])
        if name == "torch" or name.partition(".")[0] in _HARNESS:  # torch's import is hooked
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if not (spec and spec.has_location and spec.origin and self._tree.holds(spec.origin)):
            return spec
        file = self._tree.moved(spec.origin)
        if file.resolve() == Path(spec.origin).resolve():  # untracked, and linked in
            return spec
        parent = str(file.parents[1] if file.stem == "__init__" else file.parent)
        if path is None and parent not in sys.path:
            sys.path.append(parent)  # a spawned worker inherits the path, but not this hook
        found = (
            spec_from_file_location(name, file)
            if file.exists()
            else PathFinder.find_spec(name, [parent])
        )
        if found is None:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return found
