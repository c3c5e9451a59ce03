"""Looking into batches of any structure: tensors, tuples, dicts, dataclasses, ragged lists."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping
from typing import Any


def leaves(batch: Any) -> Iterator[Any]:
    """Every tensor, array, string or number in it."""
    parts = _parts(batch)
    if parts is None:
        yield batch
    else:
        for part in parts:
            yield from leaves(part)


def batch_bytes(batch: Any) -> int:
    """The size of all the batch's contents."""
    return sum(_leaf_bytes(leaf) for leaf in leaves(batch))


def count_samples(item: Any) -> int:
    """Counts the samples in something that the dataset batched itself.

    That is the length which all its fields share. A list with no such length is ragged, with one
    sample in each entry. Anything else is one sample.
    """
    if hasattr(item, "shape"):
        return int(item.shape[0]) if len(item.shape) else 1
    parts = _parts(item)
    if not parts:
        return 1
    # A list of several like things is a list of samples, and not of fields.
    if isinstance(item, list) and len(parts) > 2 and len({_kind(part) for part in parts}) == 1:
        return len(parts)
    lengths = {len(part) if isinstance(part, list) else count_samples(part) for part in parts}
    if len(lengths) == 1:
        return lengths.pop()
    return len(parts) if isinstance(item, list) and len(set(map(_kind, parts))) == 1 else 1


def _kind(part: Any) -> tuple[type, Any, int]:
    """What the samples in a list have in common: type, dtype and number of dimensions."""
    return type(part), getattr(part, "dtype", None), len(getattr(part, "shape", ()))


def _parts(batch: Any) -> list[Any] | None:
    """The fields or items of a container, or None for a leaf."""
    if isinstance(batch, Mapping):
        return list(batch.values())
    if isinstance(batch, list | tuple):
        return list(batch)
    if dataclasses.is_dataclass(batch):
        return [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    if not hasattr(batch, "shape") and hasattr(batch, "__dict__"):
        return [value for value in vars(batch).values() if hasattr(value, "shape")] or None
    return None


def _leaf_bytes(leaf: Any) -> int:
    try:
        return int(leaf.nbytes)
    except (AttributeError, RuntimeError):  # not an array, or a sparse one
        return sys.getsizeof(leaf)
