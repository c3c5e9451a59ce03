"""Turns samples into rows of digests, one for each field, so that they can be compared."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ddp_bench.checks.audit.evidence import Ints
from ddp_bench.loader.inspection.digest import digest

MAX_FIELDS = 16  # a sample's further fields are taken together as the last one
_MAX_ROWS = 512  # a longer first dimension is more likely a sequence than a batch


def fields_of(sample: Any) -> list[Any]:
    """The parts of a sample, with nested dicts and tuples flattened."""
    parts = _flattened(sample, depth=3)
    if len(parts) > MAX_FIELDS:
        parts[MAX_FIELDS - 1 :] = [parts[MAX_FIELDS - 1 :]]
    return parts


def rows_of(item: Any) -> list[list[int]]:
    """The fingerprints of the samples in an item, or an empty list if it is no batch.

    With `batch_size=None`, an item may be a batch that the dataset made itself. For example:

        ["a", "b", "c"]                            three rows: a list of samples
        (Tensor[32, 3, 8, 8], Tensor[32])          32 rows of two fields
        {"x": Tensor[32, 8], "shard": "a"}         32 rows of one field; "shard" is about them all
        (Tensor[3, 8, 8], Tensor[10])              no rows: arrays of unequal lengths are one sample
    """
    columns = fields_of(item)
    # A list of samples is not flattened into fields, so it is then the only column.
    if isinstance(item, list) and len(columns) == 1 and len(item) <= _MAX_ROWS:
        return [fingerprint(sample) for sample in item]
    lengths = [_length(column) for column in columns]
    length = next(filter(None, lengths), 0)
    if not length or length > _MAX_ROWS:
        return []
    for column, size in zip(columns, lengths, strict=True):
        if hasattr(column, "shape") and size not in (0, length):
            return []  # arrays of unequal lengths are no batch
    batched = [column for column, size in zip(columns, lengths, strict=True) if size == length]
    return [[short_digest(value) for value in row] for row in zip(*batched, strict=True)]


def samples_in(item: Any) -> int:
    """Counts the samples in an item: the length that all its fields have, or else 1.

    `rows_of` looks for anything that could be compared, and may guess. A count is shown to the
    user, so this takes an item for a batch only if every field agrees.
    """
    lengths = set(map(_length, fields_of(item)))
    return max(*lengths, 1) if len(lengths) == 1 else 1


def short_digest(item: Any) -> int:
    return int.from_bytes(digest(item)[:8], "little", signed=True)


def fingerprint(sample: Any) -> list[int]:
    return [short_digest(field) for field in fields_of(sample)]


def as_table(fingerprints: Sequence[list[int]]) -> Ints:
    """Stacks fingerprints into an array of [sample, field], and pads short ones with zeros."""
    width = max(map(len, fingerprints), default=1)
    rows = [row + [0] * (width - len(row)) for row in fingerprints]
    return np.array(rows, dtype=np.int64).reshape(len(rows), width)


def _flattened(item: Any, depth: int) -> list[Any]:
    if isinstance(item, Mapping):
        parts = list(item.values())
    elif dataclasses.is_dataclass(item):
        parts = [getattr(item, field.name) for field in dataclasses.fields(item)]
    elif isinstance(item, tuple) or (isinstance(item, list) and _is_record(item)):
        parts = list(item)
    else:
        return [item]
    if not depth or not parts:
        return [item]
    return [field for part in parts for field in _flattened(part, depth - 1)]


def _is_record(items: list[Any]) -> bool:
    """Whether a list holds fields, as `[image, label]` does, and not a sequence of like things."""
    kinds = {
        (type(item), getattr(item, "dtype", None), getattr(item, "ndim", None))
        for item in items[: MAX_FIELDS + 1]
    }
    return len(items) <= MAX_FIELDS and len(kinds) > 1


def _length(column: Any) -> int:
    return len(column) if isinstance(column, list) or getattr(column, "ndim", None) else 0
