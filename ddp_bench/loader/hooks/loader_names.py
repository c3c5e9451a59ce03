"""Names each loader by the line of the user's code that built it, such as `train.py:88`.

Different loaders from one line, such as a helper's training and validation loaders, become
`data.py:12` and `data.py:12#2`. A loader that a framework rebuilds keeps the original's name.
"""

import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.loader.hooks.user_code import file_and_line, is_user_code

_REBUILDERS = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning")

_MOST_FROM_A_LINE = 8  # later ones share the last name, so that our memory is bounded

CallStack = tuple[tuple[str, int], ...]


@dataclass
class _Origin:
    """Where a loader was built, and what it reads."""

    site: str  # the innermost line of the user's code, as `train.py:88`
    stack: CallStack
    dataset: Callable[[], Any]  # a weak reference
    identity: tuple[int, type]  # the dataset's id and type, since a list has no weak reference
    length: int | None
    callers: tuple[str, ...]  # the lines of the user's code on the stack, innermost first
    framework: str | None
    used: bool = False  # the loader has been iterated


class LoaderNames:
    """The names given so far in this process."""

    def __init__(self) -> None:
        self._origins: dict[str, _Origin] = {}
        self._latest = ""

    def assign(self, dataset: Any, caller: FrameType) -> str:
        """The name of a loader of `dataset` that is being built in the frame `caller`."""
        frames = [frame for frame, _ in traceback.walk_stack(caller) if not _in_init(frame)]
        if frames and rebuilds_loaders(frames[0]):
            # Accelerate wraps a stream in a dataset of its own.
            wanted = _identity(dataset), _identity(getattr(dataset, "__dict__", {}).get("dataset"))
            for name in (self._latest, *self._origins):
                if name and self._origins[name].identity in wanted:
                    return name
        site = call_site(frames)
        stack = tuple((frame.f_code.co_filename, frame.f_lineno) for frame in frames)
        callers = tuple(map(file_and_line, filter(is_user_code, frames)))
        by_trainer = any(f.f_globals.get("__name__") == "transformers.trainer" for f in frames)
        framework = "Trainer" if by_trainer else None
        origin = _Origin(
            site, stack, _weak(dataset), _identity(dataset), _length(dataset), callers, framework
        )
        # If it replaces an earlier loader from that line it takes its name, or else a new one.
        siblings = {name: old for name, old in self._origins.items() if old.site == site}
        replaced = (name for name, old in siblings.items() if _replaces(origin, old))
        fresh = f"{site}#{min(len(siblings) + 1, _MOST_FROM_A_LINE)}" if siblings else site
        self._latest = next(replaced, fresh)
        self._origins[self._latest] = origin
        return self._latest

    def label(self, name: str) -> str:
        """The loader's name as reports show it.

        If a helper builds several loaders, that is the first line up the stack that is this
        loader's alone.
        """
        origin = self._origins.get(name)
        if not origin:
            return name
        siblings = [
            other.callers
            for other in self._origins.values()
            if other.site == origin.site and other is not origin
        ]
        for depth, line in enumerate(origin.callers):
            is_shared = any(depth < len(lines) and lines[depth] == line for lines in siblings)
            if siblings and not is_shared:
                return line
        return name

    def callers(self, name: str) -> tuple[str, ...]:
        """The lines of the user's code through which the loader was built, innermost first."""
        return self._origins[name].callers

    def framework(self, name: str) -> str | None:
        return self._origins[name].framework if name in self._origins else None

    @property
    def first(self) -> str | None:
        """The name of the first loader that was built."""
        return next(iter(self._origins), None)

    def mark_used(self, name: str) -> None:
        if name in self._origins:
            self._origins[name].used = True


def call_site(frames: list[FrameType]) -> str:
    """`file.py:line` of the innermost frame in the user's code. If all of the program is
    installed as a package, that of the innermost frame."""
    return file_and_line(next(filter(is_user_code, frames), frames[0]))


def rebuilds_loaders(frame: FrameType) -> bool:
    """Whether the frame is in Lightning or Accelerate, which build a user's loader again."""
    return str(frame.f_globals.get("__name__")).split(".")[0] in _REBUILDERS


def _replaces(new: _Origin, old: _Origin) -> bool:
    """Whether it is the same loader built again, as some scripts do for each epoch."""
    if new.stack != old.stack:
        return old.used and new.identity == old.identity
    return old.used and (new.length == old.length or old.dataset() is None)


def _in_init(frame: FrameType) -> bool:
    """Whether the frame is a loader's `__init__`, or Lightning's wrapper around one."""
    code = frame.f_code
    if code.co_name not in ("__init__", "__setattr__", "wrapper") or not code.co_argcount:
        return False
    return issubclass(type(frame.f_locals.get(code.co_varnames[0])), DataLoader)


def _identity(dataset: Any) -> tuple[int, type]:
    return id(dataset), type(dataset)


def _weak(dataset: Any) -> Callable[[], Any]:
    """A weak reference. One to a dataset that cannot have any, such as a list, never dies."""
    try:
        return weakref.ref(dataset)
    except TypeError:
        return lambda: True


def _length(dataset: Any) -> int | None:
    with suppress_in_script(Exception):
        return None if isinstance(dataset, IterableDataset) else len(dataset)
    return None
