"""Decides which of a script's loaders is the training one, or that the user must say."""

import os
import re
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from ddp_bench.loader.hooks.user_code import file_and_line, is_same_place
from ddp_bench.trials.ranks import takeover_source as source

_RANDOM_SAMPLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_SAMPLER_NAMES = ("sampler", "batch_sampler")


class LoaderChoice:
    """The loaders that the script has built so far. `wanted` is the one that `--loader` names."""

    def __init__(self, wanted: str | None) -> None:
        self.names: list[str] = []  # of every loader built so far
        # The latest of each name. One that the script has dropped cannot be its training loader.
        self.loaders: WeakValueDictionary[str, DataLoader[Any]] = WeakValueDictionary()
        self._wanted_loader: DataLoader[Any] | None = None  # keeps it alive
        self._wanted = wanted
        self._evaluating: set[str] = set()  # the loaders that are known not to train
        self._files: set[str] = set()  # the script's files in which loaders have been built

    def add(self, name: str, loader: DataLoader[Any], frames: Sequence[FrameType]) -> None:
        """Records a loader that is being built in `frames`."""
        if name not in self.names:
            self.names.append(name)
            if source.purpose(frames) == "evaluation":
                self._evaluating.add(name)
        if self._wanted and self._wanted not in self.names:
            # `run` names a helper's loaders by the lines that call it, so those count too.
            places = [name, *map(file_and_line, frames)]
            if any(is_same_place(self._wanted, place) for place in places):
                self._wanted = name
        if name == self._wanted:
            self._wanted_loader = loader
        self.loaders[name] = loader
        self._files.update(file for file, _ in source.position(frames))

    def lets_pass(self, name: str, frames: Sequence[FrameType]) -> bool:
        """Whether the script may go on with a loader that it asks for a batch."""
        if name == self._wanted:
            return False
        if not torch.is_grad_enabled() or source.purpose(frames) == "evaluation":
            self._evaluating.add(name)
            return True
        # The user's choice is still to be built, so this may be a pass that computes statistics.
        return self._wanted in self._unbuilt() and not self._trains(name, frames)

    def choose(self, asked: str | None, frames: Sequence[FrameType]) -> str | None:
        """The loader to take over, now that the script must stop. None if that is unclear.

        `asked` is the loader that was asked for a batch, or None if an optimizer is about to step.
        """
        if self._wanted:
            return self._wanted if self._wanted in self.loaders else None
        if asked is None:
            return next(iter(self.loaders)) if len(self.loaders) == 1 else None
        return asked if self._trains(asked, frames) else None

    def other_training(self, chosen: str) -> tuple[str, ...]:
        """The other loaders that may feed the training too, unless the user has chosen one."""
        others = (name for name in self.loaders if name != chosen and name not in self._evaluating)
        return () if self._wanted else tuple(others)

    def question(self, frames: Sequence[FrameType]) -> str:
        """The error for when `choose` has no answer."""
        built = ", ".join(self.names)
        if not built:
            return (
                "The command began to train before it had built a torch.utils.data.DataLoader, "
                "and was stopped. Only a DataLoader can be taken over."
            )
        if self._wanted:
            return (
                f"The command had built no loader at {self._wanted} when its training was about "
                f"to begin. Give --loader one of {built}."
            )
        later = f"; not yet built: {', '.join(self._unbuilt())}" if self._unbuilt() else ""
        return f"It is unclear which loader trains. Choose one with --loader: {built}{later}."

    def _trains(self, name: str, frames: Sequence[FrameType]) -> bool:
        """Whether it is the only candidate, the only one that shuffles, or named for training."""
        # For each other loader that might train, built or not, find whether it shuffles.
        rivals = [
            _shuffles(loader)
            for other, loader in self.loaders.items()
            if other != name and other not in self._evaluating
        ]
        rivals += [
            bool(re.search(r"shuffle\s*=\s*(?!False)|sampler\s*=", text))
            for text in self._unbuilt().values()
            if source.purpose_of([text]) != "evaluation"
        ]
        shuffles = _shuffles(self.loaders[name])
        named = source.purpose(frames) == "training"
        if not rivals:
            return True
        if any(rivals):
            return shuffles and named
        return shuffles or named

    def _unbuilt(self) -> dict[str, str]:
        """The source of loaders that the script's files may yet build, by name."""
        # The file that --loader names may be imported, and have built no loader yet.
        files = set(self._files)
        if self._wanted:
            paths = (getattr(m, "__dict__", {}).get("__file__") for m in list(sys.modules.values()))
            file_name = os.path.basename(self._wanted.rpartition(":")[0])
            files |= {path for path in paths if path and os.path.basename(path) == file_name}
        calls = source.loader_calls(sorted(files))
        if self._wanted:
            line = self._wanted.partition("#")[0]
            if texts := [text for place, text in calls.items() if is_same_place(line, place)]:
                calls[self._wanted] = texts[0]
        return {name: text for name, text in calls.items() if name not in self.names}


def _shuffles(loader: DataLoader[Any]) -> bool:
    """Whether any of the loader's samplers draws at random."""
    attributes = vars(loader)  # its constructor may have raised half-way
    samplers = [attributes.get(name) for name in _SAMPLER_NAMES]
    for _ in range(3):  # Accelerate and Lightning wrap them
        samplers += [getattr(outer, name, None) for outer in samplers for name in _SAMPLER_NAMES]
    return any(
        isinstance(sampler, _RANDOM_SAMPLERS) or getattr(sampler, "shuffle", None) is True
        for sampler in samplers
    )
