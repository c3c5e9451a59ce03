"""Says whether two versions give the same batches, and if not, where and how they differ.

The two versions have each read the same stretches of the epoch, and kept a digest of every field
of every batch. A difference between those digests is called a change only after two more checks:

1. The versions read a stretch's halves in opposite orders, which matters to a dataset that keeps
   some state. So both read that stretch again, in one order.
2. The base may not even agree with itself. So it is launched a second time, and only a field that
   it then repeats can have changed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ddp_bench.base import units
from ddp_bench.base.records.comparison import DataVerdict
from ddp_bench.checks.compare.duet import PairedStretch, at_once
from ddp_bench.checks.compare.readings import Stretch, StretchReading
from ddp_bench.checks.compare.version import VersionRunner


def judge_data(
    rounds: Sequence[PairedStretch],
    base: VersionRunner,
    new: VersionRunner,
    launch_base_again: Callable[[], AbstractContextManager[VersionRunner]],
) -> tuple[DataVerdict, str]:
    """The verdict on the data, and a sentence that explains it."""
    for what, before, after in (
        ("number of samples in the dataset", base.spec.samples, new.spec.samples),
        ("batch size", base.spec.batch_size, new.spec.batch_size),
    ):
        if before != after and None not in (before, after):
            return "changed", f"The {what} went from {before:,} to {after:,}."
    compared = {number for each in rounds for number in each.base.digests}
    differing = [each.stretch for each in rounds if each.base.digests != each.new.digests]
    if not (compared or differing):
        return "unknown", "No batches could be read side by side."
    for stretch in sorted(differing, key=lambda each: each.first_sample):
        base_reading, new_reading = _read_by_both(stretch, base, new)
        if base_reading.digests == new_reading.digests:
            continue
        with launch_base_again() as second_base:
            base_repeat = second_base.read_stretch(stretch)
        differences = list(_differences(base_reading, new_reading))
        unrepeatable = set(_differences(base_reading, base_repeat))
        for number, name in differences:
            if (number, name) not in unrepeatable:
                with_values = _read_by_both(replace(stretch, keep_batch=number), base, new)
                return "changed", f"In batch {number}, {name} {_how(*with_values, number, name)}."
        _, name = differences[0]
        return "unknown", (
            f"The base does not repeat itself: {name} differs between two launches of it, although "
            "torch, random and NumPy were seeded. Seed its other sources of randomness."
        )
    return "same", f"The {units.count(len(compared), 'batch')} compared had the same bytes."


def _read_by_both(
    stretch: Stretch, base: VersionRunner, new: VersionRunner
) -> tuple[StretchReading, StretchReading]:
    return at_once(partial(base.read_stretch, stretch), partial(new.read_stretch, stretch))


def _differences(base: StretchReading, new: StretchReading) -> Iterator[tuple[int, str]]:
    """The number of the batch and the name of each field that differs, the earliest first."""
    for number in sorted(base.digests.keys() | new.digests.keys()):
        before = base.digests.get(number, {})
        after = new.digests.get(number, {})
        yield from (
            (number, name) for name in before | after if before.get(name) != after.get(name)
        )


def _how(base: StretchReading, new: StretchReading, number: int, name: str) -> str:
    """The rest of a sentence about one field that has changed."""
    if name not in base.kept or name not in new.kept:
        return "is new" if name in new.kept else "is gone"
    before = base.kept[name]
    after = new.kept[name]
    if before.type_name != after.type_name:
        return f"has another type: {after.type_name}, where it was {before.type_name}"
    if base.indices[number] != new.indices[number]:
        return "has another order: the sampler gives other indices"
    if before.values is None or after.values is None:
        return "has other values"
    if before.values.shape != after.values.shape:
        return f"has another shape: {after.values.shape}, where it was {before.values.shape}"
    arrays = before.values, after.values
    return _moved_samples(*arrays) or _reversed_channels(*arrays) or _other_values(*arrays)


def _moved_samples(before: Any, after: Any) -> str | None:
    """Describes a batch whose samples have changed places, or returns None."""
    if not before.ndim:
        return None
    old_rows = [row.tobytes() for row in before]
    new_rows = [row.tobytes() for row in after]
    if sorted(old_rows) == sorted(new_rows):
        return "has the same samples in another order"
    if len(set(old_rows)) < len(old_rows):  # equal rows, such as labels, cannot be followed
        return None
    if any(new != old and new in old_rows for new, old in zip(new_rows, old_rows, strict=True)):
        gone = len(set(old_rows) - set(new_rows))
        return f"has another order, and lacks {gone} of its {len(old_rows)} samples"
    return None


def _reversed_channels(before: Any, after: Any) -> str | None:
    """Describes images whose three channels come in the opposite order, or returns None."""
    for axis in range(1, before.ndim):
        if before.shape[axis] == 3 and np.array_equal(np.flip(before, axis), after):
            return f"has other values: its axis {axis} is reversed, as BGR is for RGB"
    return None


def _other_values(before: Any, after: Any) -> str:
    """Describes how many of the values differ, and by how much."""
    if before.dtype.kind not in "biuf":  # they are not real numbers
        return f"has other values in {units.share(float(np.mean(before != after)))} of its entries"
    differs = (before != after) & ~(np.isnan(before) & np.isnan(after))
    change = np.abs(after.astype(np.float64) - before)
    return (
        f"has other values in {units.share(float(differs.mean()))} of its entries, by "
        f"{np.nanmean(change):.3g} on average and {np.nanmax(change):.3g} at most. Its mean went "
        f"from {np.nanmean(before, dtype=np.float64):.4g} to "
        f"{np.nanmean(after, dtype=np.float64):.4g}"
    )
