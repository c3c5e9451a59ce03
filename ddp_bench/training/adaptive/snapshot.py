"""A digest of what a dataset or a sampler holds now, to tell later whether it has changed."""

import inspect
import itertools
import types
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ddp_bench.data.generators import is_generator
from ddp_bench.data.references import SMALL, Named, attributes, entries, nested_code, references

_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_UNIQUE = itertools.count()
_MOST_OBJECTS = 6000
_MOST_ENTRIES = 200_000  # a longer container or array is sampled evenly


class StateDigest(NamedTuple):
    """Comparable within one process only."""

    structure: int  # the kinds of object, which change when a file or a pool is opened
    values: int


def snapshot(*roots: Any, skip: Any = None) -> StateDigest:
    """Covers attributes, containers, arrays, closures and the globals that the user's code
    names, but not `skip`. What cannot be looked into counts as changed every time."""
    try:
        return _walk(roots, skip)
    except Exception:
        return StateDigest(0, next(_UNIQUE))


def _walk(roots: tuple[Any, ...], skip: Any) -> StateDigest:
    seen = {id(thing): thing for thing in (*roots, skip)}  # kept alive, so that ids stay unique
    queue, kinds, values = deque(roots), {("", id(type(root))) for root in roots}, 0
    while queue:
        owner = queue.popleft()
        values = hash((values, id(type(owner)), *_contents(owner)))
        for name, part in _parts(owner):
            kinds.add((name, id(type(part))))
            if type(part) in _SCALARS:
                values = hash((values, name, _scalar(part)))
            elif id(part) not in seen and len(seen) < _MOST_OBJECTS:
                seen[id(part)] = part
                queue.append(part)
    return StateDigest(hash(frozenset(kinds)), values)


def _parts(thing: Any) -> Iterable[Named]:
    """A method leads only to the attributes that it names. Its object may hold the whole job, as
    a LightningDataModule does that collates."""
    if type(thing) is not types.MethodType or isinstance(thing.__self__, type):
        return references(thing)
    owner, functions, names = thing.__self__, [thing.__func__], set[str]()
    for function in functions:
        codes = nested_code(function.__code__) if hasattr(function, "__code__") else ()
        for name in sorted({name for code in codes for name in code.co_names} - names):
            names.add(name)
            member = inspect.getattr_static(type(owner), name, None)
            member = member.fget if isinstance(member, property) else member
            functions += [member] if member is not None else []
    used = [(f".{name}", part) for name, part in attributes(owner).items() if name in names]
    return [*used, *(("", function) for function in functions)]


def _scalar(value: Any) -> Any:
    return value if type(value) in (str, bytes) else repr(value)  # hash(-1) equals hash(-2)


def _contents(thing: Any) -> Iterator[Any]:
    """What `references` does not show."""
    kind = type(thing)
    if issubclass(kind, torch.Tensor):
        yield str(thing.shape)
        # Workers see shared memory as it is now, so a change there needs no new workers.
        if thing.is_cpu and thing.layout is torch.strided and not thing.is_shared():
            yield from (thing.data_ptr(), _tensor_checksum(thing))
    elif issubclass(kind, np.ndarray):
        yield thing.shape
        if _is_private(thing):
            yield _checksum(thing)
    elif issubclass(kind, np.generic | bytearray | range):
        yield repr(thing)
    elif kind is types.CodeType:
        yield id(thing)
    elif is_generator(thing):
        yield _generator_state(thing)
    elif (items := entries(thing)) is not None:
        yield len(items)
        if issubclass(kind, dict) and len(items) <= SMALL:
            yield from dict.keys(thing)
        if len(items) > SMALL:
            stride = 1 + len(items) // _MOST_ENTRIES
            yield hash(tuple(map(id, itertools.islice(items, 0, None, stride))))


def _is_private(array: Any) -> bool:
    """Whether the array's memory is this process's own, and not a mapped file or shared."""
    while isinstance(array, np.ndarray) and array.base is not None:
        array = array.base
    return not array.is_shared() if torch.is_tensor(array) else isinstance(array, np.ndarray)


def _checksum(array: Any) -> int:
    stride = 1 + array.size // _MOST_ENTRIES
    return zlib.crc32((array if stride == 1 else np.asarray(array).flat[::stride]).tobytes())


def _tensor_checksum(tensor: torch.Tensor) -> int:
    same_size = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # NumPy lacks some float types
    plain = tensor.detach().as_subclass(torch.Tensor)
    return _checksum(plain.view(same_size.get(plain.element_size(), plain.dtype)).numpy())


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return _checksum(generator.get_state().numpy())
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    return repr(generator.get_state()) if hasattr(generator, "get_state") else generator.getstate()
