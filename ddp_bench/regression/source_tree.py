"""Making a rank import the user's project from one copy of it, however it was installed."""

import importlib
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType

_HARNESS = ("ddp_bench", "__main__", "__mp_main__")  # the same on both sides


@dataclass(frozen=True)
class Tree:
    """`folder` stands in for `repository`. For the new version they are the same."""

    repository: Path
    folder: Path

    def holds(self, path: str | Path) -> bool:
        """Whether it is the project's own, and not in an environment kept inside the project."""
        path = Path(path).resolve()
        if not path.is_relative_to(self.repository) or path.is_relative_to(self._elsewhere):
            return False
        prefixes = {Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix)}
        inner = (prefix for prefix in prefixes if self.repository in prefix.parents)
        installed = "site-packages" in path.relative_to(self.repository).parts
        return not installed and not any(path.is_relative_to(prefix) for prefix in inner)

    @property
    def _elsewhere(self) -> Path:
        """The copy, which is inside the repository where TMPDIR is."""
        return self.repository / ".git" if self.folder == self.repository else self.folder

    def moved(self, path: str | Path) -> Path:
        if not self.holds(path):
            return Path(path)
        return self.folder / Path(path).resolve().relative_to(self.repository)

    def enter(self) -> None:
        """Runs on a rank, before any of the user's code."""
        sys.dont_write_bytecode = True
        os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
        here = self.moved(Path.cwd())
        # First, so that a copy installed without -e does not serve both versions.
        roots = [here, here / "src", self.folder, self.folder / "src"]
        first = [root for root in roots if root.is_dir() and not (root / "__init__.py").exists()]
        sys.path[:] = map(str, dict.fromkeys([*first, *map(self.moved, sys.path)]))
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
    """Catches what still leads to the working tree: an editable install's import hook, or an
    absolute path that the code itself put on sys.path."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] in _HARNESS:
            return None
        others = (one for one in sys.meta_path if one is not self and hasattr(one, "find_spec"))
        spec = next(filter(None, (one.find_spec(name, path, target) for one in others)), None)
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
