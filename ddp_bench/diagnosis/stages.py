"""Timing the stages that we can recognise: reading files, decoding images, and transforms."""

import builtins
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from typing import Any
from unittest.mock import patch

from PIL import Image, ImageFile
from torch import nn

from ddp_bench.diagnosis.function_names import DECODING, READING, lambda_name
from ddp_bench.diagnosis.stopwatch import Stopwatch

_CONTAINERS = ("Compose", "RandomApply", "RandomChoice", "RandomOrder")
_CALLED_THROUGH = {"torchvision.transforms": "__call__", "torchvision.transforms.v2": "forward"}


@contextmanager
def timed_stages(watch: Stopwatch) -> Iterator[None]:
    """Patches classes and not instances, so it finds a Compose wherever the dataset keeps it."""
    timed_open = _timed_open(watch)
    patches = [
        (builtins, "open", timed_open),
        (io, "open", timed_open),
        (Image, "open", _timed(watch, DECODING, Image.open)),
        (ImageFile.ImageFile, "load", _timed(watch, DECODING, ImageFile.ImageFile.load)),
    ]
    with ExitStack() as stack:
        for module, method in _CALLED_THROUGH.items():
            for name in _CONTAINERS if module in sys.modules else ():
                container = getattr(sys.modules[module], name)
                timed = _timed_container(watch, getattr(container, method), stack)
                patches.append((container, method, timed))
        for owner, attribute, replacement in patches:
            stack.enter_context(patch.object(owner, attribute, replacement))
        yield


def _timed(watch: Stopwatch, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: watch.run(stage, function, *args, **kwargs)


def _timed_open(watch: Stopwatch) -> Callable[..., Any]:
    plain_open = builtins.open

    class TimedFile(io.FileIO):
        readinto = _timed(watch, READING, io.FileIO.readinto)
        readall = _timed(watch, READING, io.FileIO.readall)

    def timed_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if mode != "rb" or args or kwargs:
            return plain_open(file, mode, *args, **kwargs)
        name = file if isinstance(file, int) else os.fspath(file)
        raw = watch.run(READING, TimedFile, name)
        return io.BufferedReader(raw, max(getattr(raw, "_blksize", 0), io.DEFAULT_BUFFER_SIZE))

    return timed_open


def _timed_container(
    watch: Stopwatch, call: Callable[..., Any], undo: ExitStack
) -> Callable[..., Any]:
    def timed_call(container: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(container.transforms, _TimedTransforms):
            timed = _TimedTransforms(_Transform(watch, each) for each in container.transforms)
            # Through vars(), since a Module refuses a list for its ModuleList.
            undo.enter_context(patch.dict(vars(container), transforms=timed))
        return call(container, *args, **kwargs)

    return timed_call


class _TimedTransforms(list["_Transform"]):
    pass


class _Transform:
    def __init__(self, watch: Stopwatch, transform: Any) -> None:
        self._watch, self._transform, self._name = watch, transform, _name_of(transform)
        if type(transform) is nn.Sequential:
            parts = [_Transform(watch, part) for part in transform]
            self._transform = partial(reduce, lambda value, part: part(value), parts)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._name in _CONTAINERS:  # its parts are timed, and it is no stage itself
            return self._transform(*args, **kwargs)
        return self._watch.run(self._name, self._transform, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_transform"), name)


def _name_of(transform: Any) -> str:
    if isinstance(transform, partial):
        return _name_of(transform.func)
    if type(transform).__name__ == "Lambda" and hasattr(transform, "lambd"):
        return _name_of(transform.lambd)
    name = str(getattr(transform, "__name__", type(transform).__name__))
    return lambda_name(transform.__code__) if name == "<lambda>" else name
