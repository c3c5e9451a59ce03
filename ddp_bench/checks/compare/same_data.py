"""Says whether two versions give the same batches, and if not, where and how they differ.

Only what the base repeats when it is launched a second time can be called changed.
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
from ddp_bench.checks.compare.readings import StretchReading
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
    differing = [each for each in rounds if each.base.digests != each.new.digests]
    if not differing:
        compared = {number for each in rounds for number in each.base.digests}
        if not compared:
            return "unknown", "No batches could be read side by side."
        return "same", f"The {units.count(len(compared), 'batch')} compared had the same bytes."
    # The versions may have read that stretch in different orders, so they read it again.
    stretch = min((each.stretch for each in differing), key=lambda each: each.first_sample)
    first, changed = at_once(lambda: base.read_stretch(stretch), lambda: new.read_stretch(stretch))
    if first.digests == changed.digests:
        return (
            "same",
            f"The {units.count(len(first.digests), 'batch')} compared had the same bytes.",
        )
    # Launch the base again, to find a field that differs although the base repeats it.
    with launch_base_again() as twin:
        again = twin.read_stretch(stretch)
    for number, name in _differences(first, changed):
        if first.digests.get(number, {}).get(name) == again.digests.get(number, {}).get(name):
            kept = replace(stretch, keep_batch=number)
            old, now = at_once(partial(base.read_stretch, kept), partial(new.read_stretch, kept))
            return "changed", f"In batch {number}, {name} {_how(old, now, number, name)}."
    _, name = next(_differences(first, changed))
    return "unknown", (
        f"The base does not repeat itself: {name} differs between two launches of it, although "
        "torch, random and NumPy were seeded. Seed its other sources of randomness."
    )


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
    old_type, old = base.kept[name]
    new_type, now = new.kept[name]
    if old_type != new_type:
        return f"has another type: {new_type}, where it was {old_type}"
    if base.indices[number] != new.indices[number]:
        return "has another order: the sampler gives other indices"
    if old is None or now is None:
        return "has other values"
    if old.shape != now.shape:
        return f"has another shape: {now.shape}, where it was {old.shape}"
    return _other_order(old, now) or _other_values(old, now)


def _other_order(old: Any, now: Any) -> str | None:
    """Describes arrays that hold the same values in other places, or returns None."""
    if not old.ndim:
        return None
    old_rows, new_rows = ([row.tobytes() for row in array] for array in (old, now))
    if sorted(old_rows) == sorted(new_rows):
        return "has the same samples in another order"
    are_distinct = len(set(old_rows)) == len(old_rows)
    moved = sum(row != own and row in old_rows for row, own in zip(new_rows, old_rows, strict=True))
    if are_distinct and moved:
        gone = len(set(old_rows) - set(new_rows))
        return f"has another order, and lacks {gone} of its {len(old_rows)} samples"
    for axis in range(1, old.ndim):
        if old.shape[axis] == 3 and np.array_equal(np.flip(old, axis), now):
            return f"has other values: its axis {axis} is reversed, as BGR is for RGB"
    return None


def _other_values(old: Any, now: Any) -> str:
    """Describes how many of the values differ, and by how much."""
    differ = units.share(float(np.mean(old != now)))
    if old.dtype.kind not in "biuf":
        return f"has other values in {differ} of its entries"
    change = now.astype(np.float64) - old
    return (
        f"has other values in {differ} of its entries, by {np.nanmean(np.abs(change)):.3g} on "
        f"average and {np.nanmax(np.abs(change)):.3g} at most. Its mean went from "
        f"{np.nanmean(old, dtype=np.float64):.4g} to {np.nanmean(now, dtype=np.float64):.4g}"
    )
