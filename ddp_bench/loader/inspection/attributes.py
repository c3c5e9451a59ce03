"""Inspects and copies a dataset's attributes, without reading a sample from it."""

import copy
import io
import itertools
import os
import socket
import types
from collections.abc import Iterable, Iterator
from typing import Any

from ddp_bench.base.suppression import suppress_in_script
from ddp_bench.loader.inspection.references import Named

_DEPTH = 5  # how far attributes are followed
_SMALL = 64  # a longer container is data, not structure
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, io.IOBase)
_NEVER_FINALIZED: list[Any] = []  # copies that would close what their originals still use


def _attributes(thing: Any) -> dict[str, Any]:
    """An object's attributes, or none if it is one that we do not look inside."""
    if isinstance(thing, _OPAQUE) or hasattr(type(thing), "__array__"):
        return {}
    return vars(thing) if hasattr(thing, "__dict__") else {}


def held(thing: Any, name: str = "dataset") -> Iterator[tuple[str, Any]]:
    """The object and its attributes' values, nearest first, each with its dotted name."""
    level = [(name, thing)]
    seen = {id(thing)}
    for _ in range(_DEPTH):
        yield from level
        below = []
        for path, owner in level[: _SMALL**2]:
            parts = [(f"{path}.{key}", value) for key, value in _attributes(owner).items()]
            if isinstance(owner, dict | list | tuple):
                values = owner.values() if isinstance(owner, dict) else owner
                parts += [(f"{path}[]", value) for value in itertools.islice(values, _SMALL)]
            for part in parts:
                if id(part[1]) not in seen:
                    seen.add(id(part[1]))
                    below.append(part)
        level = below


def nested_datasets(dataset: Any) -> Iterator[Any]:
    """The dataset, and the datasets that it wraps."""
    from torch.utils.data import Dataset

    for _, part in held(dataset):
        if part is dataset or isinstance(part, Dataset):
            yield part


def stale_epoch(dataset: Any) -> bool:
    """Whether the dataset has a `set_epoch` that would not reach persistent workers."""
    return any(
        callable(getattr(type(part), "set_epoch", None)) and not _shares_epoch(part)
        for part in nested_datasets(dataset)
    )


def _shares_epoch(dataset: Any) -> bool:
    """Whether the dataset keeps its epoch in shared memory, where running workers see it change."""
    return any("epoch" in path.lower() and is_shared(part) for path, part in held(dataset))


def is_shared(part: Any) -> bool:
    """Whether it lies in shared memory, so that a change to it reaches workers that are running."""
    kind = type(part)
    return str(kind.__module__).startswith(("multiprocessing.", "ctypes")) or (
        hasattr(kind, "is_shared") and bool(part.is_shared())
    )


def shared_handles(objects: Iterable[Named], stream: bool) -> tuple[str, ...]:
    """Names the objects through which even a child process would take data from its parent.

    For a stream those are files, sockets, queues and iterators. For a map-style dataset it is only
    a connection: that seeks in a file, and the probe sees it do so.
    """
    is_handle = _is_stream_source if stream else _is_connection
    # A dataset that is its own iterator rewinds in __iter__.
    found = ((path, part) for path, part in objects if path != "dataset" and is_handle(part))
    return tuple(f"{path} ({type(part).__name__})" for path, part in found)


def _is_connection(part: Any) -> bool:
    """Whether it is a TCP socket that is connected."""
    if issubclass(type(part), socket.socket) and part.family in (socket.AF_INET, socket.AF_INET6):
        with suppress_in_script(OSError):
            return bool(part.type == socket.SOCK_STREAM and part.getpeername())
    return False


def _is_stream_source(part: Any) -> bool:
    """Whether reading from it consumes something: a file, a socket, a queue or an iterator."""
    kind = type(part)
    if issubclass(kind, io.IOBase):
        return not part.closed and (part.readable() or not part.writable())
    if issubclass(kind, socket.socket):
        return bool(part.fileno() >= 0)
    queues = ("multiprocessing.queues", "multiprocessing.connection", "queue")
    return kind.__module__ in queues or issubclass(kind, Iterator)


def private_copy(thing: Any, depth: int = _DEPTH) -> Any:
    """A copy of a dataset's structure that shares its data. What it opens lazily when it is read
    stays in the copy, where no worker forked later finds it."""
    if depth and type(thing) in (list, tuple) and len(thing) <= _SMALL:
        return type(thing)(private_copy(part, depth - 1) for part in thing)
    if depth and type(thing) is dict and len(thing) <= _SMALL:
        return {key: private_copy(part, depth - 1) for key, part in thing.items()}
    attributes = _attributes(thing)
    closes = hasattr(type(thing), "__del__")
    if not depth or not attributes or (closes and not hasattr(thing, "__getitem__")):
        return thing
    try:
        twin = copy.copy(thing)
    except Exception:  # locks and the like refuse, and are best shared
        return thing
    if closes:
        _NEVER_FINALIZED.append(twin)
    if twin is not thing:
        vars(twin).update({key: private_copy(part, depth - 1) for key, part in attributes.items()})
    return twin


def files_of(dataset: Any) -> Iterator[str]:
    """The files that the dataset names, directly or through a folder."""
    if callable(getattr(dataset, "files", None)):
        yield from dataset.files()
        return
    folders = []
    named = False  # it has a list of files, which makes walking its folders needless
    for _, part in held(dataset):
        if isinstance(part, str | os.PathLike) and os.sep in str(part) and os.path.isdir(part):
            folders.append(part)
        # A list may hold paths, or (path, label) pairs as ImageFolder's does.
        for entry in part if isinstance(part, list | tuple) else [part]:
            path = entry[0] if isinstance(entry, tuple | list) and entry else entry
            if not isinstance(path, str | os.PathLike) or not os.path.isfile(path):
                break
            named = named or entry is not part
            yield os.fspath(path)
    if named:
        return
    for folder in folders:
        for root, _, names in os.walk(os.fspath(folder)):
            yield from (os.path.join(root, name) for name in names)
